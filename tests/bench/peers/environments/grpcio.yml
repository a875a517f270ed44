# The minimal Python server.
name: torchd-grpcio
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - pip
  - pip:
      - grpcio==1.86.*
      - prometheus-client==0.27.*
      - uvloop
