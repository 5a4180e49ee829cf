"""Activations and their gradients on the way between two stages of any sizes."""

import torch
from torch import Tensor

from megasp.layout._boxes import Piece, transfers
from megasp.layout._stages import Stage
from megasp.mpu._context import ParallelContext
from megasp.mpu._group import Message, Pending, rows
from megasp.mpu._reshard import messages


class Boundary:
    """This rank's side of the boundary with the stage `other`, for logical tensors of `shape` [s, b, h]."""

    def __init__(self, context: ParallelContext, other: Stage, shape: tuple[int, int, int], dtype: torch.dtype) -> None:
        seq_length, samples, hidden_size = shape
        stage, rank = context.place.stage, context.world.rank
        boxes = stage.boundary(seq_length, samples)[rank]
        theirs = {peer: [Piece("", box) for box in held] for peer, held in other.boundary(seq_length, samples).items()}
        # Both sides' boxes are disjoint, so the same transfers serve both directions.
        self._transfers = transfers([Piece("", box) for box in boxes], theirs)
        self._runs = [len(run) for run, _ in boxes]
        self._context, self._dtype = context, dtype
        length = stage.lengths(seq_length)[context.place.cp_rank]
        self._tokens = stage.tokens(length)
        self._replicated = not stage.sequence_parallel
        self._shape = (length if self._replicated else sum(self._runs), len(boxes[0][1]), hidden_size)

    def send(self, x: Tensor) -> Pending[None]:
        return self._context.world.exchange(self._messages(x), [])

    def receive(self) -> Pending[Tensor]:
        arrival = torch.empty(self._shape, dtype=self._dtype, device=self._context.device)

        def finish() -> Tensor:
            if self._replicated:
                self._context.tensor.all_gather(self._mine(arrival), self._tokens, out=arrival).wait()
            return arrival

        return Pending([self._context.world.exchange([], self._messages(arrival))], finish)

    def _messages(self, x: Tensor) -> list[Message]:
        return messages(self._transfers, self._mine(x).split(self._runs))

    def _mine(self, x: Tensor) -> Tensor:
        return rows(x, self._tokens[self._context.tensor.rank]) if self._replicated else x
