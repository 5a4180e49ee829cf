"""Attention, either as one fused call or tile by tile with a log-sum-exp merge.

Tensors are [s, b, n, d]: sequence, batch, heads and head size. Under GQA, equally many consecutive query heads share
each KV head. Values may have another head size than queries and keys. See `megasp.kernels.attention.tiles` for tiles.

`sinks` [n] adds a logit to each head's softmax. It has no value, so it only takes a share of the weights.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megasp.config.device import AttentionBackend
from megasp.kernels.attention.accumulators import AttentionAccumulator, AttentionGradAccumulator, KVGrads
from megasp.kernels.attention.flash import flash_attention, flash_unsupported_reason
from megasp.kernels.attention.sdpa import cudnn_attention, sdpa_attention
from megasp.kernels.attention.tile_kernels import UNFUSED_BACKENDS
from megasp.kernels.attention.tiles import AttentionMask, Tiling, tiles
from megasp.kernels.gemm import accumulation_dtype


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AttentionMask,
    dropout: float = 0.0,
    backend: AttentionBackend = "auto",
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute attention on one rank. The result has the shape of `q`, with the head size of `v`.

    `k` and `v` cover a whole sequence. `q` covers all of it too, or its last positions when decoding with a KV cache.
    """
    if mask.window is not None and mask.window >= len(k) - 1:
        mask = mask._replace(window=None)
    # One fused call needs no merge. But it hides the log-sum-exp, which sinks need.
    one_call = q.is_cuda and len(q) == len(k) and backend not in UNFUSED_BACKENDS and sinks is None
    plain_mask = mask.window is None and mask.starts is None
    if v.shape[-1] != q.shape[-1]:
        if one_call and plain_mask and (out := cudnn_attention(q, k, v, mask.causal, dropout, backend)) is not None:
            return out
        return attend_padded(partial(attention, mask=mask, dropout=dropout, backend=backend, sinks=sinks), q, k, v)
    if q.is_cuda and q.shape[1] > 1 and mask.has_branches:
        return attend_in_one_row(partial(attention, dropout=dropout, backend=backend, sinks=sinks), q, k, v, mask)
    if one_call and not mask.has_branches:
        if plain_mask:
            out = sdpa_attention(q, k, v, mask.causal, dropout, backend)
            if out is not None:
                return out
        if not flash_unsupported_reason(q, dropout):
            return flash_attention(q, k, v, mask, dropout)
    query_positions = range(len(k) - len(q), len(k))
    mask_tiles = tiles((query_positions,), (range(len(k)),), mask)
    return _Attention.apply(q, k, v, sinks, mask_tiles, dropout, backend)


def attend_padded(attend: Callable[[Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Call `attend` with one head size for all three, as FlashAttention needs. Channels of zeros change nothing."""
    key_size, value_size = q.shape[-1], v.shape[-1]
    if value_size < key_size:
        return attend(q, k, F.pad(v, (0, key_size - value_size)))[..., :value_size]
    if value_size > key_size:
        q = q * (value_size / key_size) ** 0.5  # The kernel divides the scores by the root of the padded size.
        q, k = (F.pad(x, (0, value_size - key_size)) for x in (q, k))
    return attend(q, k, v)


def attend_in_one_row(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
    """Call `attend` on one sample that joins all the samples' trees, which one variable-length call then takes."""
    length, samples = q.shape[:2]
    out = attend(*(x.transpose(0, 1).flatten(0, 1).unsqueeze(1) for x in (q, k, v)), mask.in_one_row(length))
    return out.view(samples, length, *out.shape[2:]).transpose(0, 1)


def repeat_kv_if_uneven(x: Tensor, kv_head_of: Sequence[int], dim: int) -> Tensor:
    """Make the GQA groups of the keys or values `x` equal in size, as kernels assume.

    `kv_head_of` is each query head's KV head, and `dim` is the axis of heads. If the groups are unequal, each query
    head gets its own copy of its KV head.
    """
    if len(set(Counter(kv_head_of).values())) == 1:
        return x
    return torch.cat([x.narrow(dim, head - kv_head_of[0], 1) for head in kv_head_of], dim)


def repeat_kv_backward(grads: KVGrads, kv_head_of: Sequence[int]) -> KVGrads:
    """Sum the gradients of the copies that `repeat_kv_if_uneven` made, in fp32 or wider."""
    sizes = list(Counter(kv_head_of).values())
    if len(set(sizes)) == 1:
        return grads
    dtype = accumulation_dtype(grads.k.dtype)
    k, v = (torch.stack([part.sum(1, dtype=dtype) for part in x.split(sizes, 1)], 1) for x in (grads.k, grads.v))
    return grads._replace(k=k, v=v)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        mask_tiles: Tiling,
        dropout: float,
        backend: AttentionBackend,
    ) -> Tensor:
        total = AttentionAccumulator(q, dropout, backend)
        total.add(k, v, mask_tiles)
        out, lse = total.finish(sinks)
        ctx.save_for_backward(k, v, q, sinks, out, lse)
        ctx.mask_tiles, ctx.kernel, ctx.states = mask_tiles, total.kernel, total.states
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        k, v, q, sinks, out, lse = ctx.saved_tensors
        total = AttentionGradAccumulator(ctx.kernel, ctx.states, q, out, lse, grad)
        kv_grads = total.add(k, v, ctx.mask_tiles)
        assert kv_grads is not None
        sinks_grad = total.sinks_grad(sinks) if ctx.needs_input_grad[3] else None
        return total.q_grad(), *kv_grads.whole(k), sinks_grad, None, None, None
