"""Attention as a sum over tiles, forward and backward. Keys and values may arrive in parts, as they do in a ring.

Arguments and results are [s, b, n, d]. Inside, tensors are viewed as the tile kernels take them: [b, n, s, d].
Each sum starts as its first term, if that covers all rows, and moves to fp32 only when a second one comes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megasp.config.device import AttentionBackend
from megasp.kernels.attention.tile_kernels import Block, TileKernel, tile_kernel
from megasp.kernels.attention.tiles import ALL_SAMPLES, Tiling
from megasp.kernels.gemm import accumulation_dtype


class AttentionAccumulator:
    """Accumulates the attention of `q`, by merging each tile's output according to its log-sum-exp."""

    def __init__(self, q: Tensor, dropout: float, backend: AttentionBackend = "auto") -> None:
        self._q = q.movedim(0, 2)
        self.kernel = tile_kernel(q, dropout, backend)
        self.states: list[Any] = []  # Each block's dropout state, for the backward pass.
        self._out: Tensor | None = None
        self._lse: Tensor | None = None
        self._reached: dict[int | None, int] = {}  # By sample, the row from which no query has an output yet.

    def add(self, k: Tensor, v: Tensor, work: Tiling) -> None:
        """Attend over the tiles `work` of `k` and `v`, and merge the result into the output."""
        k, v = k.movedim(0, 2), v.movedim(0, 2)
        for block in self.kernel.blocks(work):
            qkv = _queries(self._q, block), _keys(k, block), _keys(v, block)
            out, lse, state = self.kernel.forward(block, qkv)
            self.states.append(state)
            reached = self._reached.get(block.samples.start, 0)
            self._reached[block.samples.start] = max(reached, block.queries.stop)
            if self._out is None and out.shape == self._q.shape:
                self._out, self._lse = out, lse
                continue
            self._out = _widened(self._out, self._q)
            if self._lse is None:
                self._lse = self._out.new_full(self._out.shape[:-1], -torch.inf)
            total, total_lse = _queries(self._out, block), _queries(self._lse, block)
            if block.queries.start >= reached:
                total.copy_(out)
                total_lse.copy_(lse)
            else:  # Weighted by the difference of the log-sum-exps, so that nothing overflows.
                total.lerp_(out.to(total.dtype), (lse - total_lse).sigmoid_().unsqueeze(-1))
                torch.logaddexp(total_lse, lse, out=total_lse)

    def finish(self, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the output, contiguous and in the type of `q`, and its log-sum-exp, which is [b, n, s].

        A sink is merged as one more part, whose output is 0. So the tiles' backward passes need not know of it.
        """
        out, lse = self._out, self._lse
        assert out is not None, "Every query sees at least its own key."
        assert lse is not None
        if sinks is not None:
            sinks = sinks.to(lse.dtype).unsqueeze(-1)
            out.mul_((lse - sinks).sigmoid_().unsqueeze(-1))
            lse = torch.logaddexp(lse, sinks)
        return _sequence_first(out, self._q.dtype), lse


class KVGrads(NamedTuple):
    """The gradients of some samples' keys and values in the rows `keys`, each [b, n, rows, d]. The others' are 0."""

    samples: slice
    keys: range
    k: Tensor
    v: Tensor

    def add_to(self, total: Tensor) -> None:
        """Add them to the gradients of all keys and values, which are [2, s, b, n, d]."""
        k_total, v_total = total.movedim(1, 3).unbind()
        _keys(k_total, self).add_(self.k)
        _keys(v_total, self).add_(self.v)

    def whole(self, like: Tensor) -> Sequence[Tensor]:
        """Return the gradients of all keys and of all values, in the shape and type of the keys `like`."""
        if self.k.numel() == like.numel():
            return _sequence_first(self.k, like.dtype), _sequence_first(self.v, like.dtype)
        total = like.new_zeros(2, *like.shape)
        self.add_to(total)
        return total.unbind()


class AttentionGradAccumulator:
    """Runs an `AttentionAccumulator` backward. Call `add` with the same keys and values, in the same order."""

    def __init__(
        self, kernel: TileKernel, states: list[Any], q: Tensor, out: Tensor, lse: Tensor, grad: Tensor
    ) -> None:
        """Take `out` and `lse` as `AttentionAccumulator.finish` gave them, and `grad`, the gradient of `out`."""
        self._kernel = kernel
        self._states = iter(states)
        self._q, self._out, self._grad = (x.movedim(0, 2) for x in (q, out, grad.contiguous()))
        self._lse = lse
        self._q_grad: Tensor | None = None
        self._inputs: dict[tuple[int | None, range], tuple[Tensor, ...]] = {}  # A ring's steps share two sets of rows.

    def add(self, k: Tensor, v: Tensor, work: Tiling) -> KVGrads | None:
        """Add to the queries' gradient, and return that of `k` and `v` from these queries, or None without tiles."""
        blocks = list(self._kernel.blocks(work))
        if len(blocks) <= 1:
            return self._add_block(blocks[0], k, v) if blocks else None
        total = k.new_zeros(2, *k.shape, dtype=accumulation_dtype(k.dtype))
        for block in blocks:
            self._add_block(block, k, v).add_to(total)
        return KVGrads(ALL_SAMPLES, range(len(k)), *total.movedim(1, 3).unbind())

    def q_grad(self) -> Tensor:
        """Return the gradient of `q` so far, in its shape and type."""
        assert self._q_grad is not None
        return _sequence_first(self._q_grad, self._q.dtype)

    def sinks_grad(self, sinks: Tensor) -> Tensor:
        """Return the gradient of `sinks`. A sink scales the output down, at the rate of its own softmax weight."""
        weights = (sinks.to(self._lse.dtype).unsqueeze(-1) - self._lse).exp_()
        output_terms = (self._out.to(weights.dtype) * self._grad).sum(-1)
        return weights.mul_(output_terms).sum((0, 2)).neg_().to(sinks.dtype)

    def _add_block(self, block: Block, k: Tensor, v: Tensor) -> KVGrads:
        q, out, lse, grad = self._inputs_of(block)
        qkv = q, _keys(k.movedim(0, 2), block), _keys(v.movedim(0, 2), block)
        q_grad, k_grad, v_grad = self._kernel.backward(block, qkv, out, lse, grad, next(self._states))
        if self._q_grad is None and q_grad.shape == self._q.shape:
            self._q_grad = q_grad
        else:
            self._q_grad = _widened(self._q_grad, self._q)
            _queries(self._q_grad, block).add_(q_grad)
        return KVGrads(block.samples, block.keys, k_grad, v_grad)

    def _inputs_of(self, block: Block) -> tuple[Tensor, ...]:
        rows = block.samples.start, block.queries
        if rows not in self._inputs:
            q, out, lse, grad = (_queries(x, block) for x in (self._q, self._out, self._lse, self._grad))
            if lse.storage_offset() or not lse.is_contiguous():  # Rows from the middle may not be aligned.
                lse = lse.clone(memory_format=torch.contiguous_format)
            self._inputs[rows] = q, out, lse, grad
        return self._inputs[rows]


def _queries(x: Tensor, block: Block) -> Tensor:
    return _rows(x, block.samples, block.queries)


def _keys(x: Tensor, block: Block | KVGrads) -> Tensor:
    return _rows(x, block.samples, block.keys)


def _rows(x: Tensor, samples: slice, rows: range) -> Tensor:
    """Slice [b, n, s, ...]. Each view costs the host microseconds, so one that would change nothing is not made."""
    if samples != ALL_SAMPLES:
        x = x[samples]
    return x if len(rows) == x.shape[2] else x.narrow(2, rows.start, len(rows))


def _widened(total: Tensor | None, like: Tensor) -> Tensor:
    """Return the sum so far in fp32 or wider, which is zeros before its first term."""
    dtype = accumulation_dtype(like.dtype)
    return torch.zeros_like(like, dtype=dtype) if total is None else total.to(dtype)


def _sequence_first(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn [b, n, s, d] into a contiguous [s, b, n, d] of `dtype`, by one copy at most."""
    return x.movedim(2, 0).to(dtype, memory_format=torch.contiguous_format).contiguous().detach()
