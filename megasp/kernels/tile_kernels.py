"""Attention over one tile, with the log-sum-exp that lets tiles be merged.

Tensors are [b, n, s, d], and the log-sum-exp is [b, n, s]. Equal runs of query heads share a KV head.
Backward takes the output and log-sum-exp of the queries' whole rows, and gives this tile's terms.
"""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from megasp.config.device import AttentionBackend
from megasp.kernels.flash import Block, CudaFlash, Triple, flash_obstacle
from megasp.kernels.gemm import accumulation_dtype
from megasp.layout.tiles import Tile

PLAIN = ("unfused", "local")
_LEAST_QUERIES = 128  # In a block of plain products.
_GPU_SCORES = 2**26  # In such a block on a GPU, where smaller ones would leave it waiting for their launches.


class TileKernel(Protocol):
    def cut(self, work: Sequence[Tile]) -> Iterable[Block]:
        """The blocks in which this kernel takes the tiles."""

    def forward(self, tile: Any, qkv: Triple) -> tuple[Tensor, Tensor, Any]:
        """The output, the log-sum-exp, and what backward needs to draw the same dropout."""

    def backward(self, tile: Any, qkv: Triple, out: Tensor, lse: Tensor, grad: Tensor, state: Any) -> Triple: ...


def tile_kernel(q: Tensor, dropout: float, backend: AttentionBackend) -> TileKernel:
    """For queries of [s, b, n, d]."""
    if not q.is_cuda:
        return _PlainGemms(dropout) if dropout or backend in PLAIN else _CpuFlash()
    if backend not in PLAIN:
        if not (obstacle := flash_obstacle(q, dropout)):
            return CudaFlash(dropout, q.shape[-1])
        if len(q) > 1:  # One query of a generation is as fast this way.
            warnings.warn(
                f"Attention falls back to unfused GEMMs, several times slower than FlashAttention: {obstacle}.",
                stacklevel=1,
            )
    return _PlainGemms(dropout, _GPU_SCORES // q.shape[1:3].numel())


def _mask(tile: Tile, like: Tensor) -> Tensor | None:
    if not (tile.hides_earlier or tile.hides_later):
        return None
    hidden = like.new_full((len(tile.queries), len(tile.keys)), -math.inf)
    later = hidden.triu(min(tile.last + 1, len(tile.keys)))
    return later.add_(hidden.tril(tile.first - 1)) if tile.hides_earlier else later


class _CpuFlash:
    """It skips hidden keys only in runs of 512, so short causal tiles go faster as masked blocks."""

    def cut(self, work: Sequence[Tile]) -> Iterator[Tile]:
        for tile in work:
            if not tile.hides_earlier and (not tile.hides_later or (tile.last == 0 and len(tile.keys) > 1024)):
                yield tile
            else:
                yield from tile.blocks(64 if len(tile.keys) <= 512 else 256)

    def forward(self, tile: Tile, qkv: Triple) -> tuple[Tensor, Tensor, Any]:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*qkv, **self._options(tile, qkv[0]))
        return out, lse, None

    def backward(self, tile: Tile, qkv: Triple, out: Tensor, lse: Tensor, grad: Tensor, state: Any) -> Triple:
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(grad, *qkv, out, lse, **self._options(tile, out))

    def _options(self, tile: Tile, like: Tensor) -> dict[str, Any]:
        causal = tile.last == 0 and not tile.hides_earlier
        return {"dropout_p": 0.0, "is_causal": causal, "attn_mask": None if causal else _mask(tile, like)}


class _PlainGemms:
    """Plain products in fp32 or wider, for any device and with dropout. Only one block's scores exist at a time."""

    def __init__(self, dropout: float, scores_per_head: int = 0) -> None:
        self._dropout, self._scores_per_head = dropout, scores_per_head

    def cut(self, work: Sequence[Tile]) -> Iterator[Tile]:
        for tile in work:
            yield from tile.blocks(max(self._scores_per_head // len(tile.keys), _LEAST_QUERIES))

    def forward(self, tile: Tile, qkv: Triple) -> tuple[Tensor, Tensor, Any]:
        q, k, v = self._widened(qkv)
        scores = self._scores(tile, q, k)
        lse = scores.logsumexp(-1, keepdim=True)
        weights, state = scores.sub_(lse).exp_(), None
        if self._dropout:
            generator = torch.cuda.default_generators[q.device.index] if q.is_cuda else torch.default_generator
            state = generator.get_state()
            weights.mul_(self._kept(weights, generator))
        return (weights @ v).flatten(1, 2), lse.flatten(1, 2).squeeze(-1), state

    def backward(self, tile: Tile, qkv: Triple, out: Tensor, lse: Tensor, grad: Tensor, state: Any) -> Triple:
        q, k, v = self._widened(qkv)
        out, lse, grad = (x.unflatten(1, q.shape[1:3]).to(q.dtype) for x in (out, lse.unsqueeze(-1), grad))
        weights = dropped = self._scores(tile, q, k).sub_(lse).exp_()
        weights_grad = grad @ v.mT
        if self._dropout:
            kept = self._kept(weights, torch.Generator(q.device).set_state(state))
            dropped, weights_grad = weights * kept, weights_grad.mul_(kept)
        scores_grad = weights_grad.sub_((grad * out).sum(-1, keepdim=True)).mul_(weights).mul_(q.shape[-1] ** -0.5)
        return (scores_grad @ k).flatten(1, 2), (scores_grad.mT @ q).sum(2), (dropped.mT @ grad).sum(2)

    def _widened(self, qkv: Triple) -> Triple:
        """All [b, KV heads, query heads of each or 1, s, d]."""
        q, k, v = (x.unflatten(1, (qkv[1].shape[1], -1)).to(accumulation_dtype(x.dtype)) for x in qkv)
        return q, k, v

    def _scores(self, tile: Tile, q: Tensor, k: Tensor) -> Tensor:
        scores, mask = (q * q.shape[-1] ** -0.5) @ k.mT, _mask(tile, q)
        return scores if mask is None else scores.add_(mask)

    def _kept(self, like: Tensor, generator: torch.Generator) -> Tensor:
        return like.new_empty(like.shape).bernoulli_(1 - self._dropout, generator=generator).div_(1 - self._dropout)
