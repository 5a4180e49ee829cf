"""Whole sequences on a GPU by `scaled_dot_product_attention`, for the cases that it serves best.

No order of backends is ever set. PyTorch replaces that order with its own at a process's first call, so a recomputed
layer would take another kernel than its first pass did.
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megasp.config.device import AttentionBackend
from megasp.kernels.flash import flash_obstacle


def sdpa_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float, backend: AttentionBackend
) -> Tensor | None:
    """[s, b, n, d] -> the same. None leaves it to FlashAttention or, where nothing fused fits, to plain products."""
    obstacle = flash_obstacle(q, dropout)
    if backend == "flash" and not obstacle:
        return None
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    if backend == "fused":
        if torch.backends.cuda.can_use_cudnn_attention(_parameters(q, k, v, causal, dropout)):
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return _attend(q, k, v, causal, dropout)
        warnings.warn("cuDNN does not take this attention, so --attention-backend fused falls back.", stacklevel=1)
    if not obstacle:  # PyTorch prefers cuDNN on the GPUs and cuDNN versions where it has found that sound and faster.
        return _attend(q, k, v, causal, dropout)
    # The kernel that is left takes no grouped heads.
    k, v = (x.unsqueeze(2).expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    if not torch.backends.cuda.can_use_efficient_attention(_parameters(q, k, v, causal, dropout)):
        return None
    warnings.warn(
        f"Attention falls back to PyTorch's memory-efficient kernel, which is slower than FlashAttention: {obstacle}.",
        stacklevel=1,
    )
    return _attend(q, k, v, causal, dropout)


def _parameters(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float) -> torch.backends.cuda.SDPAParams:
    return torch.backends.cuda.SDPAParams(q, k, v, None, dropout, causal, q.shape[1] != k.shape[1])


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float) -> Tensor:
    """[b, n, s, d] -> [s, b, n, d]"""
    grouped = q.shape[1] != k.shape[1]
    out = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal, enable_gqa=grouped)
    return out.permute(2, 0, 1, 3)
