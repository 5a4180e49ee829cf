"""Ring attention: queries stay, while keys and values go round. Tensors are [s, b, n, d]."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megasp.config.device import AttentionBackend
from megasp.kernels.attention import AttentionGradient, AttentionSum, equal_groups, sum_groups
from megasp.layout.split import Ranges
from megasp.layout.tiles import AttentionMask, Tile, tiles
from megasp.mpu.group import Group, Pending


class Ring(NamedTuple):
    group: Group
    positions: Sequence[Ranges]  # The runs of the sequence that each rank holds.
    reads: Sequence[int]  # Each query head's KV head.
    mask: AttentionMask
    backend: AttentionBackend = "auto"

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        return _RingAttention.apply(q, k, v, self, dropout)

    def visit(self, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor, Sequence[Tile]]]:
        """Yield each rank's keys and values, this one's first. The next travel while the caller works."""
        rank, size = self.group.rank, self.group.size
        kv = torch.stack([k, v])
        for step in range(size):
            moving = self.pass_on(kv, step) if step + 1 < size else None
            k, v = equal_groups(kv, self.reads, 3)
            yield k, v, tiles(self.positions[rank], self.positions[(rank - step) % size], self.mask)
            kv = moving.wait() if moving else kv

    def pass_on(self, x: Tensor, step: int) -> Pending[Tensor]:
        """Send [2, s, ...] for the tokens of `step` to the next rank, and receive it for those of the next step."""
        rank, size = self.group.rank, self.group.size
        arrival = x.new_empty(2, sum(map(len, self.positions[(rank - step - 1) % size])), *x.shape[2:])
        return self.group.exchange([((rank + 1) % size, x)], [((rank - 1) % size, arrival)]).then(arrival)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: Ring, dropout: float) -> Tensor:
        total = AttentionSum(q, dropout, ring.backend)
        for step, visitor in enumerate(ring.visit(k, v)):
            total.add(*visitor, alone=step == 0 and len(visitor[2]) == 1)
        out = total.out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, total.lse)
        ctx.ring, ctx.kernel, ctx.states = ring, total.kernel, total.states
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The sum of a rank's key and value gradients follows them round, one step behind, and ends at home.
        (q, k, v, out, lse), ring = ctx.saved_tensors, ctx.ring
        total = AttentionGradient(ctx.kernel, ctx.states, q, out, lse, grad.contiguous())
        terms = (sum_groups(total.add(*visitor), ring.reads, 3) for visitor in ring.visit(k, v))
        own, following = next(terms), None
        for step, term in enumerate(terms, start=1):
            following = ring.pass_on(term.add_(following.wait()) if following else term, step)
        k_grad, v_grad = (own.add_(following.wait()) if following else own).to(k.dtype)
        return total.q_grad.to(q.dtype), k_grad, v_grad, None, None
