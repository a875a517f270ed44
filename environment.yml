# What torchd is built with. The test and lint tools have their own files in tests/ and tools/.
name: torchd
channels:
  - conda-forge
dependencies:
  - libtorch=2.14.1=cpu_mkl*
  - libgrpc=1.83.1
  - prometheus-cpp=1.3.0
  - aws-sdk-cpp=1.11
  - simdjson=4.6
  - re2
  - nlohmann_json=3.12
  - yaml-cpp=0.8
  - cli11=2.7
  - libboost-headers>=1.88
  - openssl=3
  - libzip=1
  - zlib=1
  - bzip2=1
  - liblzma-devel=5
  - libdeflate=1
  - xxhash=0.8
  - icu=78
  - oniguruma=6.9
  - libjpeg-turbo=3
  - libpng=1.6
  - libwebp-base=1
  - cxx-compiler=2.0
  - cmake=4
  - ninja=1
  - ccache=4
  - gtest=1.18
