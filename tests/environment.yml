# Python's torch and the stock clients: the tests' and benchmarks' source of expected values.
name: torchd-test
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - grpcurl
  - pip
  # conda-forge's builds of these would replace the PyTorch above, or clash with its protobuf.
  - pip:
      - torch==2.14.1
      - grpcio==1.86.*
      - grpcio-health-checking==1.86.*
      - grpcio-tools==1.86.*
      - prometheus-client==0.27.*
      - pytest==9.*
      - pytest-timeout==2.*
      - safetensors==0.8.*
      - scikit-learn==1.10.*
      - sentence-transformers==6.3.0
      - timm==1.0.32
      - torchvision==0.29.2
      - transformers==5.27.1
