# Infinity needs NumPy 1, and so an older Python and PyTorch than the other peers.
name: torchd-infinity
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=2.13.*=cpu_mkl*
  - numpy<2
  - pip
  - pip:
      - infinity-emb[server,torch,optimum,logging]==0.0.78
