# MLServer asks for Python 3.12 at most. It runs on 3.13, and so on the others' PyTorch build.
name: torchd-mlserver
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - pip
  - pip:
      - mlserver==1.7.1
      - grpcio==1.86.*
      - uvloop==0.21.0  # later ones crash its workers
