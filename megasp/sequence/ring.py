"""Ring attention: queries stay on their rank, while keys and values go round. Tensors are [s, b, n, d].

In step i, a rank attends to block i: the keys and values of the rank that is i places before it. Each step starts one
transfer, which overlaps with its attention. In the backward pass, the sum of a block's gradients follows the block one
step behind, in the same message as the next block, and ends on its owner.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megasp.comm.group import Group, Pending
from megasp.config.device import AttentionBackend
from megasp.kernels.attention.accumulators import AttentionAccumulator, AttentionGradAccumulator
from megasp.kernels.attention.core import attend_padded, repeat_kv_backward, repeat_kv_if_uneven
from megasp.kernels.attention.tiles import AttentionMask, Tiling, tiles
from megasp.kernels.gemm import accumulation_dtype
from megasp.layout.split import Ranges


class Ring(NamedTuple):
    """Ring attention over the ranks of `group`, which may hold unequal parts of the sequence."""

    group: Group
    positions: Sequence[Ranges]  # The ranges of the sequence that each rank holds, such as `zigzag` gives.
    kv_head_of: Sequence[int]  # Each query head's KV head.
    mask: AttentionMask
    backend: AttentionBackend = "auto"

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, sinks: Tensor | None = None) -> Tensor:
        """Attend with this rank's queries over all ranks' keys and values. It is differentiable.

        The gradient of `sinks` is this rank's term, as a weight's is.
        """
        return attend_padded(lambda *qkv: _RingAttention.apply(*qkv, sinks, self, dropout), q, k, v)

    def tokens(self, step: int) -> int:
        """Count the tokens of the block of `step`. That of step `group.size` is this rank's own again."""
        return sum(map(len, self._block_positions(step)))

    def work(self, kv: Tensor, step: int) -> tuple[Tensor, Tensor, Tiling]:
        """Return the keys and the values in `kv`, the block of `step`, with the tiles that this rank attends to."""
        k, v = repeat_kv_if_uneven(kv, self.kv_head_of, dim=3).unbind()
        return k, v, tiles(self.positions[self.group.rank], self._block_positions(step), self.mask)

    def shift(self, sent: Tensor, received: Tensor) -> Pending[None]:
        """Start sending to the next rank, and receiving from the previous one."""
        rank, size = self.group.rank, self.group.size
        return self.group.exchange([((rank + 1) % size, sent)], [((rank - 1) % size, received)])

    def _block_positions(self, step: int) -> Ranges:
        return self.positions[(self.group.rank - step) % self.group.size]


class _Parcel:
    """One buffer with a block's gradient sums, and then the next block's keys and values. Each is [2, s, b, n, d].

    A rank receives it, adds its own gradients in place and sends it on, so nothing is ever packed or unpacked.
    """

    def __init__(self, like: Tensor, grad_tokens: int, kv_tokens: int) -> None:
        wide, row = accumulation_dtype(like.dtype), like.shape[1:]
        sizes = [2 * grad_tokens * row.numel() * wide.itemsize, 2 * kv_tokens * row.numel() * like.dtype.itemsize]
        self.bytes = like.new_empty(sum(sizes), dtype=torch.uint8)
        self.grad_bytes, self.kv_bytes = self.bytes.split_with_sizes(sizes)
        self.grad = self.grad_bytes.view(wide).view(2, grad_tokens, *row)
        self.kv = self.kv_bytes.view(like.dtype).view(2, kv_tokens, *row)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: Ring, dropout: float) -> Tensor:
        total = AttentionAccumulator(q, dropout, ring.backend)
        for step, kv in enumerate(_blocks(ring, torch.stack([k, v]))):
            total.add(*ring.work(kv, step))
        out, lse = total.finish(sinks)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.ring, ctx.kernel, ctx.states = ring, total.kernel, total.states
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        ring = ctx.ring
        total = AttentionGradAccumulator(ctx.kernel, ctx.states, q, out, lse, grad)
        kv_grad = _circulate_backward(ring, total, k, v)
        sinks_grad = total.sinks_grad(sinks) if ctx.needs_input_grad[3] else None
        return total.q_grad(), *kv_grad.to(k.dtype).unbind(), sinks_grad, None, None


def _blocks(ring: Ring, kv: Tensor) -> Iterator[Tensor]:
    """Yield each step's block, from this rank's own, `kv`. The next one travels while the caller works."""
    for step in range(1, ring.group.size):
        arriving = kv.new_empty(2, ring.tokens(step), *kv.shape[2:])
        pending = ring.shift(kv, arriving)
        yield kv
        pending.wait()
        del pending  # It holds the block that has left.
        kv = arriving
    yield kv


def _circulate_backward(ring: Ring, total: AttentionGradAccumulator, k: Tensor, v: Tensor) -> Tensor:
    """Run each step's backward pass, and return the gradients of `k` and `v` from all ranks, as [2, s, b, n, d]."""
    size = ring.group.size
    held, own_grads = _Parcel(k, 0, len(k)), None
    torch.stack([k, v], out=held.kv)
    for step in range(size + 1):  # The last one only brings the sums home.
        kv_moves = step + 1 < size
        sums_move = step >= 2  # They start in step 1, since a rank keeps the gradients of its own block.
        arriving = _Parcel(k, ring.tokens(step) if step else 0, ring.tokens(step + 1) if kv_moves else 0)
        pending = ring.shift(
            held.bytes if kv_moves else held.grad_bytes, arriving.bytes if sums_move else arriving.kv_bytes
        )
        grads = total.add(*ring.work(held.kv, step)) if step < size else None
        grads = grads and repeat_kv_backward(grads, ring.kv_head_of)
        pending.wait()
        if step == 1:
            arriving.grad.zero_()
        if step == 0:
            own_grads = grads
        elif grads:
            grads.add_to(arriving.grad)
        held = arriving
        del pending, grads  # Free the parcel that has left before the next one is allocated.
    if own_grads:
        own_grads.add_to(held.grad)
    return held.grad
