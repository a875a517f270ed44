# PyTorch is here to export the model.
name: torchd-onnxruntime
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - pip
  - pip:
      - onnx==1.24.0
      - onnxruntime==1.32.0
      - onnxscript==0.7.2
      - pillow==13.*
      - tokenizers==0.23.3
