"""Attention over one tile, with the log-sum-exp that lets tiles be merged.

Tensors are [b, n, s, d], and the log-sum-exp is [b, n, s]. Under GQA, equally many consecutive query heads share each
KV head. The backward pass takes the merged output and log-sum-exp, and returns this tile's part of the gradients.
"""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from megasp.config.device import AttentionBackend
from megasp.kernels.attention.cudnn import CudnnTiles
from megasp.kernels.attention.flash import QKV, Block, flash_unsupported_reason
from megasp.kernels.attention.tiles import Tile, Tiling
from megasp.kernels.gemm import accumulation_dtype

UNFUSED_BACKENDS = ("unfused", "local")
_MIN_BLOCK_QUERIES = 128  # In a block of unfused attention.
_GPU_BLOCK_SCORES = 2**26  # On a GPU, smaller blocks would be bound by kernel launches.


class TileKernel(Protocol):
    """An attention kernel that works on tiles."""

    def blocks(self, mask_tiles: Tiling) -> Iterable[Block]:
        """Split or join the tiles into blocks, each of which is one call of `forward`."""

    def forward(self, tile: Any, qkv: QKV) -> tuple[Tensor, Tensor, Any]:
        """Return the output, the log-sum-exp, and what backward needs to draw the same dropout."""

    def backward(self, tile: Any, qkv: QKV, out: Tensor, lse: Tensor, grad: Tensor, state: Any) -> QKV:
        """Return the gradients of `qkv`.

        `lse` is contiguous and aligned, and `out` and `grad` view rows of contiguous [s, b, n, d] tensors.
        """


def tile_kernel(q: Tensor, dropout: float, backend: AttentionBackend) -> TileKernel:
    """Choose the kernel for the queries `q`, which are [s, b, n, d]."""
    if not q.is_cuda:
        return _UnfusedAttention(dropout) if dropout or backend in UNFUSED_BACKENDS else _CpuFlash()
    if backend not in UNFUSED_BACKENDS:
        if not (obstacle := flash_unsupported_reason(q, dropout)):
            return CudnnTiles(dropout, q.shape[-1], backend, heads=q.shape[2])
        if len(q) > 1:  # When decoding one token, unfused attention is as fast.
            warnings.warn(
                f"Attention falls back to unfused GEMMs, several times slower than FlashAttention: {obstacle}.",
                stacklevel=1,
            )
    return _UnfusedAttention(dropout, _GPU_BLOCK_SCORES // q.shape[1:3].numel())


def _mask(tile: Tile, like: Tensor) -> Tensor | None:
    """Return the tile's additive mask, [queries, keys], or None if it masks nothing."""
    if not (tile.hides_earlier or tile.hides_later):
        return None
    hidden = like.new_full((len(tile.queries), len(tile.keys)), -math.inf)
    later = hidden.triu(min(tile.last + 1, len(tile.keys)))
    return later.add_(hidden.tril(tile.first - 1)) if tile.hides_earlier else later


class _CpuFlash:
    """PyTorch's CPU FlashAttention. It skips masked keys only 512 at a time, so short causal tiles are split up."""

    def blocks(self, mask_tiles: Sequence[Tile]) -> Iterator[Tile]:
        for tile in mask_tiles:
            if not tile.hides_earlier and (not tile.hides_later or (tile.last == 0 and len(tile.keys) > 1024)):
                yield tile
            else:
                yield from tile.blocks(64 if len(tile.keys) <= 512 else 256)

    def forward(self, tile: Tile, qkv: QKV) -> tuple[Tensor, Tensor, Any]:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*qkv, **self._options(tile, qkv[0]))
        return out, lse, None

    def backward(self, tile: Tile, qkv: QKV, out: Tensor, lse: Tensor, grad: Tensor, state: Any) -> QKV:
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(grad, *qkv, out, lse, **self._options(tile, out))

    def _options(self, tile: Tile, like: Tensor) -> dict[str, Any]:
        causal = tile.last == 0 and not tile.hides_earlier
        return {"dropout_p": 0.0, "is_causal": causal, "attn_mask": None if causal else _mask(tile, like)}


class _UnfusedAttention:
    """GEMMs and softmax in fp32 or wider, on any device and with dropout. It keeps one block's scores at a time."""

    def __init__(self, dropout: float, scores_per_head: int = 0) -> None:
        self._dropout, self._scores_per_head = dropout, scores_per_head

    def blocks(self, mask_tiles: Sequence[Tile]) -> Iterator[Tile]:
        for tile in mask_tiles:
            yield from tile.blocks(max(self._scores_per_head // len(tile.keys), _MIN_BLOCK_QUERIES))

    def forward(self, tile: Tile, qkv: QKV) -> tuple[Tensor, Tensor, Any]:
        q, k, v = self._grouped(qkv)
        scores = self._scores(tile, q, k)
        lse = scores.logsumexp(-1, keepdim=True)
        probs = scores.sub_(lse).exp_()
        state = None
        if self._dropout:
            generator = torch.cuda.default_generators[q.device.index] if q.is_cuda else torch.default_generator
            state = generator.get_state()
            probs.mul_(self._dropout_mask(probs, generator))
        return (probs @ v).flatten(1, 2), lse.flatten(1, 2).squeeze(-1), state

    def backward(self, tile: Tile, qkv: QKV, out: Tensor, lse: Tensor, grad: Tensor, state: Any) -> QKV:
        q, k, v = self._grouped(qkv)
        out, lse, grad = (x.unflatten(1, q.shape[1:3]).to(q.dtype) for x in (out, lse.unsqueeze(-1), grad))
        probs = dropped = self._scores(tile, q, k).sub_(lse).exp_()
        probs_grad = grad @ v.mT
        if self._dropout:
            kept = self._dropout_mask(probs, torch.Generator(q.device).set_state(state))
            dropped = probs * kept
            probs_grad.mul_(kept)
        scores_grad = probs_grad.sub_((grad * out).sum(-1, keepdim=True)).mul_(probs).mul_(q.shape[-1] ** -0.5)
        q_grad = (scores_grad @ k).flatten(1, 2)
        k_grad = (scores_grad.mT @ q).sum(2)
        v_grad = (dropped.mT @ grad).sum(2)
        return q_grad, k_grad, v_grad

    def _grouped(self, qkv: QKV) -> QKV:
        """Return `q` as [b, KV heads, group size, s, d], and `k` and `v` in groups of 1, all in fp32 or wider."""
        q, k, v = (x.unflatten(1, (qkv[1].shape[1], -1)).to(accumulation_dtype(x.dtype)) for x in qkv)
        return q, k, v

    def _scores(self, tile: Tile, q: Tensor, k: Tensor) -> Tensor:
        scores, mask = (q * q.shape[-1] ** -0.5) @ k.mT, _mask(tile, q)
        return scores if mask is None else scores.add_(mask)

    def _dropout_mask(self, like: Tensor, generator: torch.Generator) -> Tensor:
        return like.new_empty(like.shape).bernoulli_(1 - self._dropout, generator=generator).div_(1 - self._dropout)
