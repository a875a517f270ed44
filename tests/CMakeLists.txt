find_package(GTest CONFIG REQUIRED)

set(serving_tests
  support/main.cc support/faulty_files.cc support/scaler.cc core/tensor/memory_budget_test.cc
  core/serving/policy_test.cc core/serving/registry_test.cc core/dispatch/scheduler_test.cc
  core/dispatch/task_calls_test.cc core/tensor/threads_test.cc
  core/store/crash_test.cc core/store/local_store_test.cc)

# One binary: each link against LibTorch is slow.
torchd_executable(torchd_tests
  SOURCES ${serving_tests} client/client_test.cc core/checkpoint/fit_test.cc
          core/checkpoint/tree_test.cc core/format/finished_file_test.cc
          core/format/floats_test.cc core/format/safetensors_test.cc
          core/base/text_test.cc core/format/torch_save_test.cc core/base/units_test.cc
          core/kernels/layers_test.cc core/kernels/operators_test.cc
          core/module/aoti/size_expression_test.cc core/module/eager/clone_test.cc
          core/module/module_state_test.cc core/module/script/script_module_test.cc
          core/properties_test.cc core/rollout/retention_test.cc core/rollout/routing_test.cc
          core/rollout/trial_test.cc core/tensor/cloner_test.cc core/tensor/kind_test.cc
          core/tensor/scope_test.cc fuzz/found_test.cc fuzz/parsers.cc server/access/address_test.cc
          server/config/config_yaml_test.cc server/config/fields_test.cc
  DEPS server_api torchd_client GTest::gmock)
target_compile_definitions(torchd_tests PRIVATE
  TORCHD_DAEMON="$<TARGET_FILE:torchd>" TORCHD_EXAMPLE="${PROJECT_SOURCE_DIR}/deploy/example"
  TORCHD_FUZZER_FINDS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/found")
target_compile_options(torchd_tests PRIVATE $<$<CONFIG:Release>:-O1>)  # quicker to build
add_dependencies(torchd_tests torchd)
add_test(NAME torchd_tests COMMAND torchd_tests)

# Libraries for --library. The example is here to be linted: a test builds it as a user would.
foreach(source support/plugins/device.cc support/plugins/modules.cc support/plugins/operators.cc
               ${PROJECT_SOURCE_DIR}/deploy/example/plugin/digits.cc)
  cmake_path(GET source STEM name)
  add_library(test_${name} MODULE EXCLUDE_FROM_ALL)
  torchd_configure(test_${name} SOURCES ${source} DEPS torch)
  set_target_properties(test_${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endforeach()
if(TORCHD_SANITIZE)
  # Python loads this one too, and has no sanitizer's runtime.
  target_compile_options(test_operators PRIVATE -fno-sanitize=all)
endif()
target_link_libraries(test_modules PRIVATE absl::statusor)
target_link_libraries(test_digits PRIVATE absl::statusor)
# Likewise: tests/install/ builds these against what is installed.
torchd_executable(user_of_client SOURCES install/user/client.cc DEPS torchd_client)
torchd_executable(user_of_core SOURCES install/user/core.cc DEPS torchd_module)
set_target_properties(user_of_client user_of_core PROPERTIES EXCLUDE_FROM_ALL ON)
torchd_executable(test_resave SOURCES support/resave.cc DEPS torchd_checkpoint)
add_dependencies(torchd_tests test_device test_modules test_operators test_resave)

torchd_executable(bench_clones SOURCES bench/clones.cc DEPS torchd_module)
torchd_executable(bench_echo SOURCES bench/echo.cc DEPS torchd_v1)
torchd_executable(bench_kinds SOURCES bench/kinds.cc DEPS torchd_serving)
torchd_executable(bench_load SOURCES bench/load.cc DEPS torchd_v1 torchd_format CLI11::CLI11)
torchd_executable(bench_loop SOURCES bench/loop.cc DEPS torchd_proto torchd_serving)
torchd_executable(bench_tokenize SOURCES bench/tokenize.cc DEPS torchd_format torchd_tokenizer)
set(benchmarks bench_clones bench_echo bench_kinds bench_load bench_loop bench_tokenize)
set_target_properties(${benchmarks} PROPERTIES EXCLUDE_FROM_ALL ON)
add_custom_target(torchd_bench DEPENDS ${benchmarks})

# These two link only under their sanitizers. Any build defines them, so that they are linted.
torchd_executable(serving_tests
  SOURCES ${serving_tests} sanitizers/locks.cc DEPS server_metrics torchd_transfer GTest::gmock)
torchd_executable(fuzzer SOURCES fuzz/fuzzer.cc fuzz/parsers.cc DEPS server_api GTest::gmock)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
set_target_properties(serving_tests fuzzer PROPERTIES EXCLUDE_FROM_ALL ON)
