# Makes find_package(Torch) find the LibTorch inside the PyTorch that pip installed for TORCHD_PYTHON.
# The wheel's own CMake package is no use: it needs the CUDA toolkit, and its include folder would
# replace our protobuf and oneDNN headers.
execute_process(
  COMMAND ${TORCHD_PYTHON} -I -c
          "import importlib.metadata as m; d = m.distribution('torch'); print(d.version, d.locate_file('torch'), sep=';')"
  OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
list(POP_FRONT wheel wheel_version wheel_folder)
if(NOT EXISTS "${wheel_folder}/lib/libtorch.so")
  message(FATAL_ERROR "${TORCHD_PYTHON} has no PyTorch from pip; run `${TORCHD_PYTHON} -m pip install torch`")
elseif(wheel_version VERSION_LESS 2.11)
  message(FATAL_ERROR "${TORCHD_PYTHON} has PyTorch ${wheel_version}; torchd needs 2.11 or later")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${wheel_folder}/version.py)

set(Torch_DIR ${PROJECT_BINARY_DIR}/pytorch CACHE PATH "The folder of TorchConfig.cmake" FORCE)
file(MAKE_DIRECTORY ${Torch_DIR}/include)
foreach(folder ATen c10 caffe2 fmt torch)
  file(CREATE_LINK ${wheel_folder}/include/${folder} ${Torch_DIR}/include/${folder} SYMBOLIC)
endforeach()
file(CONFIGURE OUTPUT ${Torch_DIR}/TorchConfig.cmake @ONLY CONTENT [[
if(NOT TARGET torch)
  add_library(torch INTERFACE IMPORTED)
  target_include_directories(torch INTERFACE "@Torch_DIR@/include" "@Torch_DIR@/include/torch/csrc/api/include")
  # The C++ library comes first, because the wheel exports parts of an older std::filesystem.
  target_link_libraries(torch INTERFACE
    "-Wl,--push-state,--no-as-needed,-lstdc++,--pop-state"
    "@wheel_folder@/lib/libtorch_cpu.so" "@wheel_folder@/lib/libc10.so")
  # Nothing calls libtorch.so, but it loads the CUDA back end, which registers itself.
  target_link_libraries(torch INTERFACE
    "-Wl,--push-state,--no-as-needed,@wheel_folder@/lib/libtorch.so,--pop-state")
endif()
]])
