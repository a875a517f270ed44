name: torchd-lint
channels:
  - conda-forge
dependencies:
  - actionlint=1.7
  - buf=1.66
  - clang-tools=22.1
  - clang-22=22.1  # the compiler's own headers, which clang-tidy needs
  - mypy=2.3
  - ruff=0.16
  - shellcheck=0.11
