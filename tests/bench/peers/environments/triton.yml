# Only the tritonserver program in this wheel is used, so it is installed without its dependencies.
# They hold NumPy 1, which would have to be compiled for this Python.
name: torchd-triton
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - pip
  - pip:
      - nvidia-pytriton==0.7.0
