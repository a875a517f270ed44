# Python's torch, the stock clients and the real servers that the tests and benchmarks use.
name: torchd-test
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - grpcurl
  - docker-compose=5
  - prometheus=2
  - seaweedfs=4.18
  - sysroot_linux-64=2.39  # perf_analyzer needs a newer glibc than the machine may have
  - pip
  # conda-forge's builds of these would replace the PyTorch above, or clash with its protobuf.
  - pip:
      - torch==2.14.1
      - boto3==1.*
      - cohere==5.21.*
      - grpcio==1.86.*
      # The last for protobuf 6, which tritonclient and kserve need.
      - grpcio-health-checking==1.81.*
      - grpcio-tools==1.81.*
      - kserve==0.21.0
      - langchain-cohere==0.6.*
      - langchain-huggingface==1.3.*
      - langchain-openai==1.8.*
      - matplotlib==3.*
      - openai==3.*
      - openapi-spec-validator==0.9.*
      - peft==0.22.*
      - pillow==13.*
      - prometheus-client==0.27.*
      - psutil==5.9.*
      - pytest==9.*
      - pytest-timeout==2.*
      - pytest-xdist==3.*
      - safetensors==0.8.*
      - scikit-learn==1.10.*
      - selenium==4.*
      - sentence-transformers==6.3.0
      - timm==1.0.32
      - tokenizers==0.23.3
      - torch-model-archiver==0.12.0
      - torchvision==0.29.2
      - transformers==5.27.1
      - tritonclient[grpc,http]==2.75.0
