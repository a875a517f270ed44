# The compiler of the sanitizers' builds, which use environment.yml's libraries.
name: torchd-sanitizers
channels:
  - conda-forge
dependencies:
  - clang-22=22.1
  - compiler-rt=22.1
  - lld=22.1
  - llvm-tools=22.1  # names the lines in reports
