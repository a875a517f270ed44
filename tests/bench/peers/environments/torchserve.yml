# TorchServe imports PyYAML without declaring it.
name: torchd-torchserve
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - openjdk=17
  - pip
  - pip:
      - torchserve==0.12.0
      - pyyaml==6.*
