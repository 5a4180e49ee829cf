# Eight GPUs. The first stage has twice the ranks, and so twice the layers.
stages:
  - {tp: 4, layers: 16}
  - {tp: 2, layers: 8}
  - {tp: 2, layers: 8}
