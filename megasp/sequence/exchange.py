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

from megasp.layout.split import Ranges
from megasp.mpu.group import Group, Pending, ready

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
    """One journey of some tensors, from wholes to lots or from lots to wholes.

    On the wire, the gathered axis comes first. A lot is then the ranks' messages end to end, and needs no copy.
    """

    def __init__(self, group: Group, scatter_dim: int, gather_dim: int, cuts: Sequence[Cuts]) -> None:
        self._group, self._scatter_dim, self._gather_dim, self._cuts = group, scatter_dim, gather_dim, cuts
        self._lots = range(len(cuts[0].lots))
        self._moving: dict[int, list[Pending[Tensor]]] = {}
        self._blocks: list[list[tuple[range, Tensor]]] = [[] for _ in cuts]  # Of each whole, as they arrive.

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
        while self._moving:
            for moving in self._moving.pop(min(self._moving)):
                moving.wait()

    def _send_wholes(self, wholes: Tensors) -> Tensors:
        for lot in self._lots:
            self._moving[lot] = [self._scatter(x, cuts, lot) for x, cuts in zip(wholes, self._cuts, strict=True)]
        return [wholes[0].new_empty(0) for _ in self._lots]

    def _receive_lot(self, lot: int, _: Tensors) -> Tensors:
        # Autograd forbids in-place work on a view that a function returns, hence `detach`.
        return [moving.wait().movedim(0, self._gather_dim).contiguous().detach() for moving in self._moving.pop(lot)]

    def _send_lot(self, lot: int, parts: Tensors) -> Tensors:
        self._moving[lot] = [self._gather(index, part, lot) for index, part in enumerate(parts)]
        return [parts[0].new_empty(0)]

    def _receive_wholes(self, _: Tensors) -> Tensors:
        self.settle()
        arrived, self._blocks = self._blocks, [[] for _ in self._cuts]
        return [self._join(blocks, cuts) for blocks, cuts in zip(arrived, self._cuts, strict=True)]

    def _scatter(self, whole: Tensor, cuts: Cuts, lot: int) -> Pending[Tensor]:
        """Start sending each rank its range of the whole. Gives this rank's lot, with the gathered axis first."""
        spans = cuts.lots[lot]
        blocks = [whole.narrow(self._scatter_dim, span.start, len(span)).movedim(self._gather_dim, 0) for span in spans]
        others = blocks[self._group.rank].shape[1:]
        part = whole.new_empty(cuts.gathered[-1].stop, *others)
        if not any(spans):
            return ready(part)
        received = [len(span) * others.numel() for span in cuts.gathered]
        return self._group.all_to_all(_end_to_end(blocks), [block.numel() for block in blocks], part, received)

    def _gather(self, index: int, part: Tensor, lot: int) -> Pending[Tensor]:
        """Start sending each rank its range of a lot of tensor `index`, and note where the arrivals will lie."""
        cuts = self._cuts[index]
        spans, own = cuts.lots[lot], len(cuts.gathered[self._group.rank])
        shapes = [self._wire_shape(part, len(span), own) for span in spans]
        received = [shape.numel() for shape in shapes]
        arrivals = part.new_empty(sum(received))
        for span, flat, shape in zip(spans, arrivals.split(received), shapes, strict=True):
            self._blocks[index].append((span, flat.view(shape).movedim(0, self._gather_dim)))
        if not any(spans):
            return ready(arrivals)
        outgoing = part.movedim(self._gather_dim, 0).contiguous()
        sent = [len(span) * outgoing.shape[1:].numel() for span in cuts.gathered]
        return self._group.all_to_all(outgoing, sent, arrivals, received)

    def _join(self, blocks: list[tuple[range, Tensor]], cuts: Cuts) -> Tensor:
        shape = list(blocks[0][1].shape)
        shape[self._scatter_dim] = cuts.size
        whole = blocks[0][1].new_empty(shape)
        if not cuts.overlaps:
            ordered = sorted(blocks, key=lambda pair: pair[0].start)
            return torch.cat([block for _, block in ordered], self._scatter_dim, out=whole)
        whole.zero_()
        for span, block in blocks:
            whole.narrow(self._scatter_dim, span.start, len(span)).add_(block)
        return whole

    def _wire_shape(self, like: Tensor, scattered: int, gathered: int) -> torch.Size:
        shape = list(like.shape)
        shape[self._scatter_dim] = scattered
        del shape[self._gather_dim]
        return torch.Size([gathered, *shape])


def _end_to_end(blocks: list[Tensor]) -> Tensor:
    """The blocks' elements in one contiguous tensor: by one kernel if their shapes are equal."""
    first, sizes = blocks[0], [block.numel() for block in blocks]
    if all(block.shape == first.shape for block in blocks):
        return torch.cat(blocks, out=first.new_empty(len(blocks) * len(first), *first.shape[1:]))
    flat = first.new_empty(sum(sizes))
    for block, room in zip(blocks, flat.split(sizes), strict=True):
        room.view(block.shape).copy_(block)
    return flat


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
