# `./run package` builds this. The pins are those of environment.yml.
package:
  name: torchd
  version: 0.1.0

source:
  path: ../..

build:
  script:
    - cmake -S . -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DTORCHD_BUILD_TESTS=OFF $CMAKE_ARGS
    - cmake --build build --parallel $CPU_COUNT
    - cmake --install build

requirements:
  build:
    - ${{ compiler("c") }}
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake 4.*
    - ninja 1.*
  host:
    - libtorch 2.14.1.* cpu_mkl*
    - libgrpc 1.83.1.*
    - prometheus-cpp 1.3.0.*
    - aws-sdk-cpp 1.11.*
    - simdjson 4.6.*
    - re2
    - nlohmann_json 3.12.*
    - yaml-cpp 0.8.*
    - cli11 2.7.*
    - libboost-headers >=1.88
    - openssl 3.*
    - libzip 1.*
    - zlib 1.*
    - libdeflate 1.*
    - bzip2 1.*
    - liblzma-devel 5.*
    - xxhash 0.8.*
    - icu 78.*
    - oniguruma 6.9.*
    - libjpeg-turbo 3.*
    - libpng 1.6.*
    - libwebp-base 1.*
    # The programs link to these too, and a package gets a run-time pin only if it is listed.
    - aws-crt-cpp
    - libabseil
    - libprotobuf
    - llvm-openmp
    - onednn
  run:
    - libtorch * cpu_mkl*
    - zlib

tests:
  - script:
      - torchd --check $PREFIX/share/torchd/example/digits
      - torchctl --version

about:
  summary: A gRPC and REST server for PyTorch models, whose weights can be swapped under load
