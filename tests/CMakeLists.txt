find_package(GTest CONFIG REQUIRED)

# One binary: each link against LibTorch is slow.
torchd_executable(torchd_tests
  SOURCES support/eager_module.cc support/main.cc
          core/format/floats_test.cc core/format/safetensors_test.cc core/format/text_test.cc
          core/tensor/cloner_test.cc core/tensor/scope_test.cc
          core/checkpoint/fit_test.cc
          core/store/local_store_test.cc
          core/serving/registry_test.cc core/serving/scheduler_test.cc core/serving/threads_test.cc
          server/address_test.cc server/repository/config_yaml_test.cc
          client/client_test.cc
  DEPS torchd_daemon torchd_client GTest::gmock)
target_compile_definitions(torchd_tests PRIVATE
  TORCHD_DAEMON="$<TARGET_FILE:torchd>" TORCHD_EXAMPLE="${PROJECT_SOURCE_DIR}/deploy/example")
add_dependencies(torchd_tests torchd)
add_test(NAME torchd_tests COMMAND torchd_tests)

torchd_executable(bench_echo SOURCES bench/echo.cc DEPS torchd_v1)
torchd_executable(bench_load SOURCES bench/load.cc DEPS torchd_v1 torchd_format)
torchd_executable(bench_loop SOURCES bench/loop.cc DEPS torchd_proto torchd_serving)
set_target_properties(bench_echo bench_load bench_loop PROPERTIES EXCLUDE_FROM_ALL ON)
add_custom_target(torchd_bench DEPENDS bench_echo bench_load bench_loop)
