"""The all-to-all, as separate differentiable steps for sending and receiving, so that compute fits between them.

On one side a rank holds *wholes*: all of the scattered axis (heads, say), and its range of the gathered one
(tokens). On the other it holds *lots*: some of the scattered axis, and all of the gathered one. A step's backward
pass is its mirror image, and autograd runs later steps first, so what overlaps forward overlaps backward too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megasp.layout._split import Ranges
from megasp.mpu._group import Group, Pending

Tensors = Sequence[Tensor]


class Cuts(NamedTuple):
    """How one tensor is cut. Ranks' scattered ranges may overlap: on the way back to the whole, they add."""

    gathered: Ranges  # By rank.
    lots: Sequence[Ranges]  # By lot, then by rank.

    @property
    def size(self) -> int:
        return max(span.stop for lot in self.lots for span in lot)

    @property
    def overlaps(self) -> bool:
        return sum(len(span) for lot in self.lots for span in lot) > self.size


class AllToAll:
    """One journey of some tensors, from wholes to lots or from lots to wholes."""

    def __init__(self, group: Group, scatter_dim: int, gather_dim: int, cuts: Sequence[Cuts]) -> None:
        self._group, self._scatter_dim, self._gather_dim, self._cuts = group, scatter_dim, gather_dim, cuts
        self._lots = range(len(cuts[0].lots))
        self._moving: dict[int, list[Pending[Tensor]]] = {}
        self._wholes: Tensors = ()

    def send_wholes(self, *wholes: Tensor) -> Tensors:
        """Returns a ticket for each lot: an empty tensor that links the two steps in the graph."""
        return _Step.apply(self._send_wholes, self._receive_wholes, *wholes)

    def receive_lot(self, lot: int, ticket: Tensor) -> Tensors:
        return _Step.apply(partial(self._receive_lot, lot), partial(self._send_lot, lot), ticket)

    def send_lot(self, lot: int, *parts: Tensor) -> Tensor:
        return _Step.apply(partial(self._send_lot, lot), partial(self._receive_lot, lot), *parts)[0]

    def receive_wholes(self, tickets: Tensors) -> Tensors:
        return _Step.apply(self._receive_wholes, self._send_wholes, *tickets)

    def settle(self) -> None:
        """Wait for all that is in flight. A transfer that is dropped would leave the group unusable."""
        for lot in list(self._moving):
            self._receive_lot(lot, ())

    def _send_wholes(self, wholes: Tensors) -> Tensors:
        for lot in self._lots:
            self._moving[lot] = []
            for whole, cuts in zip(wholes, self._cuts, strict=True):
                part = self._like(whole, len(cuts.lots[lot][self._group.rank]), cuts.gathered[-1].stop)
                self._moving[lot].append(self._group.exchange(*self._views(whole, part, cuts, lot)).then(part))
        return [wholes[0].new_empty(0) for _ in self._lots]

    def _receive_lot(self, lot: int, _: Tensors) -> Tensors:
        return [moving.wait() for moving in self._moving.pop(lot)]

    def _send_lot(self, lot: int, parts: Tensors) -> Tensors:
        if not self._wholes:
            pairs = zip(parts, self._cuts, strict=True)
            empties = [(self._like(x, c.size, len(c.gathered[self._group.rank])), c) for x, c in pairs]
            self._wholes = [whole.zero_() if cuts.overlaps else whole for whole, cuts in empties]
        self._moving[lot] = []
        for whole, part, cuts in zip(self._wholes, parts, self._cuts, strict=True):
            receives, sends = self._views(whole, part, cuts, lot)
            self._moving[lot].append(self._group.exchange(sends, receives, add=cuts.overlaps).then(whole))
        return [parts[0].new_empty(0)]

    def _receive_wholes(self, _: Tensors) -> Tensors:
        self.settle()
        wholes, self._wholes = self._wholes, ()
        return wholes

    def _like(self, x: Tensor, scattered: int, gathered: int) -> Tensor:
        shape = list(x.shape)
        shape[self._scatter_dim], shape[self._gather_dim] = scattered, gathered
        return x.new_empty(shape)

    def _views(self, whole: Tensor, part: Tensor, cuts: Cuts, lot: int) -> tuple[list[Any], list[Any]]:
        """Each peer's share of the whole, and of the lot."""
        return (
            [(peer, whole.narrow(self._scatter_dim, r.start, len(r))) for peer, r in enumerate(cuts.lots[lot])],
            [(peer, part.narrow(self._gather_dim, r.start, len(r))) for peer, r in enumerate(cuts.gathered)],
        )


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, there: Callable[[Tensors], Tensors], back: Callable[[Tensors], Tensors], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.way_back = back, there
        # Activation checkpointing stops its replay at the last saved tensor. This keeps that past every wait.
        ctx.save_for_backward(tensors[0].new_empty(0))
        return tuple(there(tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Step.apply(*ctx.way_back, *grads)
