"""Attention for one new token of each row, over the keys and values of a cache."""

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN would build a plan for each length of the cache.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend_from_last(q: Tensor, k: Tensor, v: Tensor, is_text: Tensor | None, window: int | None) -> Tensor:
    """Attend from the last position `q` [1, b, n, d] to the keys where `is_text` [b, s] holds, in one call."""
    seen = slice(None if window is None else -window - 1, None)
    mask = None if is_text is None else is_text[:, None, None, seen]
    # No mask depends on the query, so the heads that share a KV head can stand as its queries.
    queries = q[0].unflatten(1, (k.shape[2], -1))
    with sdpa_kernel(_BACKENDS):
        out = F.scaled_dot_product_attention(queries, k[seen].permute(1, 2, 0, 3), v[seen].permute(1, 2, 0, 3), mask)
    return out.flatten(1, 2).unsqueeze(0)
