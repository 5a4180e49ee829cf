"""Attention as a sum over tiles. Tensors are [s, b, n, d], and equal runs of query heads share a KV head."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megasp.config.device import AttentionBackend
from megasp.kernels.flash import flash_attention, flash_obstacle
from megasp.kernels.gemm import accumulation_dtype
from megasp.kernels.sdpa import sdpa_attention
from megasp.kernels.tile_kernels import PLAIN, Block, TileKernel, Triple, tile_kernel
from megasp.layout.tiles import AttentionMask, Tile, tiles


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, dropout: float = 0.0, backend: AttentionBackend = "auto"
) -> Tensor:
    """The keys are a whole sequence, and the queries are its last positions."""
    if mask.window is not None and mask.window >= len(k) - 1:
        mask = mask._replace(window=None)
    if q.is_cuda and len(q) == len(k) and backend not in PLAIN:  # One call does it, with nothing to merge.
        if (
            mask == AttentionMask(mask.causal)
            and (out := sdpa_attention(q, k, v, mask.causal, dropout, backend)) is not None
        ):
            return out
        if not flash_obstacle(q, dropout):
            return flash_attention(q, k, v, mask, dropout)
    work = tiles((range(len(k) - len(q), len(k)),), (range(len(k)),), mask)
    return _Attention.apply(q, k, v, work, dropout, backend)


def equal_groups(x: Tensor, reads: Sequence[int], dim: int) -> Tensor:
    """Kernels assume that all KV heads serve equally many queries. If `reads` has it otherwise, copy one for each."""
    if len(set(Counter(reads).values())) == 1:
        return x
    return torch.cat([x.narrow(dim, head - reads[0], 1) for head in reads], dim)


def sum_groups(grad: Tensor, reads: Sequence[int], dim: int) -> Tensor:
    """The backward pass of `equal_groups`."""
    sizes = list(Counter(reads).values())
    return grad if len(set(sizes)) == 1 else torch.stack([part.sum(dim) for part in grad.split(sizes, dim)], dim)


def _part(x: Tensor, tile: Block, rows: range) -> Tensor:
    """[s, b, n, ...] -> [the tile's b, n, rows, ...]"""
    return x[rows.start : rows.stop, tile.samples].movedim(0, 2)


def _blocks(
    kernel: TileKernel, work: Sequence[Tile], q: Tensor, k: Tensor, v: Tensor
) -> Iterator[tuple[Block, Triple]]:
    for block in kernel.cut(work):
        yield block, (_part(q, block, block.queries), _part(k, block, block.keys), _part(v, block, block.keys))


class AttentionSum:
    """The attention of `q` over keys that may come in several lots. They are merged in fp32 or wider."""

    def __init__(self, q: Tensor, dropout: float, backend: AttentionBackend = "auto") -> None:
        self._q, self.kernel = q, tile_kernel(q, dropout, backend)
        self.out = q.new_zeros(q.shape, dtype=accumulation_dtype(q.dtype))
        self.lse = self.out.new_full(q.shape[:-1], -torch.inf)
        self.states: list[Any] = []  # One for each block.

    def add(self, k: Tensor, v: Tensor, work: Sequence[Tile], alone: bool = False) -> None:
        """`alone` promises that no query is in another tile, which saves the merging."""
        for block, qkv in _blocks(self.kernel, work, self._q, k, v):
            out, lse, state = self.kernel.forward(block, qkv)
            self.states.append(state)
            total, total_lse = _part(self.out, block, block.queries), _part(self.lse, block, block.queries)
            if alone:
                total.copy_(out)
                total_lse.copy_(lse)
            else:  # By the difference of the logarithms, so that nothing overflows.
                total.lerp_(out.to(total.dtype), (lse - total_lse).sigmoid_().unsqueeze(-1))
                torch.logaddexp(total_lse, lse, out=total_lse)


class AttentionGradient:
    """The backward pass of an `AttentionSum`, over the same lots in the same order."""

    def __init__(
        self, kernel: TileKernel, states: list[Any], q: Tensor, out: Tensor, lse: Tensor, grad: Tensor
    ) -> None:
        self._kernel, self._states, self._q, self._rows = kernel, iter(states), q, (out, lse, grad)
        self.q_grad = q.new_zeros(q.shape, dtype=accumulation_dtype(q.dtype))

    def add(self, k: Tensor, v: Tensor, work: Sequence[Tile]) -> Tensor:
        """Add to `q_grad`, and return these keys' and values' terms as [2, s, b, n, d]."""
        kv_grad = self.q_grad.new_zeros(2, *k.shape)
        for block, qkv in _blocks(self._kernel, work, self._q, k, v):
            out, lse, grad = (_part(x, block, block.queries) for x in self._rows)
            terms = self._kernel.backward(block, qkv, out, lse, grad, next(self._states))
            _part(self.q_grad, block, block.queries).add_(terms[0])
            for total, term in zip(kv_grad, terms[1:], strict=True):
                _part(total, block, block.keys).add_(term)
        return kv_grad


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, work: Sequence[Tile], dropout: float, backend: AttentionBackend
    ) -> Tensor:
        total = AttentionSum(q, dropout, backend)
        total.add(k, v, work, alone=True)
        out = total.out.to(q.dtype)
        ctx.save_for_backward(k, v, q, out, total.lse)
        ctx.work, ctx.kernel, ctx.states = work, total.kernel, total.states
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        k, v, q, out, lse = ctx.saved_tensors
        total = AttentionGradient(ctx.kernel, ctx.states, q, out, lse, grad.contiguous())
        k_grad, v_grad = total.add(k, v, ctx.work).to(k.dtype)
        return total.q_grad.to(q.dtype), k_grad, v_grad, None, None, None
