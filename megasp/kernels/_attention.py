"""Causal attention over whole sequences."""

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
    """All [s, b, n, d]. Equal runs of query heads share a KV head, and the queries are the last positions."""
    earlier, mask = len(k) - len(q), None
    if earlier:
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(earlier)
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=not earlier, enable_gqa=grouped)
    return out.permute(2, 0, 1, 3)
