"""Attention on one rank, as one fused call or as a sum over tiles.

- `core` is the entry point. It makes one call to `sdpa` or `flash` where it can.
- Otherwise `tiles` cuts the mask into rectangles, and `accumulators` merges their results.
- `tile_kernels` computes one tile. On a GPU, it calls `cudnn` or `flash`.
- `branches` gathers the keys of trees, so that `flash` takes all their tiles in one call.
"""
