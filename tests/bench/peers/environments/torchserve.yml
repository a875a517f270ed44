# TorchServe imports PyYAML without declaring it. Its image handler needs the last three.
name: torchd-torchserve
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - openjdk=17
  - pip
  - pip:
      - torch==2.14.1
      - torchserve==0.12.0
      - pyyaml==6.*
      - captum==0.*
      - pillow==13.*
      - torchvision==0.29.2
