# PyTorch is here to convert the model, and NNCF to quantise it.
name: torchd-openvino
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - pip
  - pip:
      - nncf==3.5.0
      - openvino==2026.5.1
