# Clang from $TORCHD_CLANG, with the standard library and sysroot of the active conda environment.
set(CMAKE_C_COMPILER $ENV{TORCHD_CLANG}/bin/clang-22)
set(CMAKE_CXX_COMPILER $ENV{TORCHD_CLANG}/bin/clang++-22)
set(conda $ENV{CONDA_PREFIX})
set(CMAKE_C_FLAGS_INIT "--no-default-config --target=x86_64-conda-linux-gnu \
--gcc-toolchain=${conda} --sysroot=${conda}/x86_64-conda-linux-gnu/sysroot -isystem ${conda}/include")
# The libraries were built by GCC, which names templates as Clang 17 did.
set(CMAKE_CXX_FLAGS_INIT "${CMAKE_C_FLAGS_INIT} -fclang-abi-compat=17 -Wno-pass-failed")
foreach(kind EXE MODULE SHARED)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-fuse-ld=lld -L${conda}/lib -Wl,-rpath,${conda}/lib")
endforeach()
