inputs:
  x: {dtype: F32, shape: [-1, 64]}
samples:
  - x: sample.json
batching:
  max_size: 64
