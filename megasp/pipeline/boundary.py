"""Activations and their gradients on the way between two stages of any sizes."""

from typing import NamedTuple

import torch
from torch import Tensor

from megasp.kernels.gemm import accumulation_dtype
from megasp.layout.boxes import Piece, transfers
from megasp.layout.stages import Stage
from megasp.mpu.context import ParallelContext
from megasp.mpu.cross_entropy import STATISTICS
from megasp.mpu.group import Message, Pending, rows
from megasp.mpu.resharding import messages


class StageTensors(NamedTuple):
    """What one chunk hands to another."""

    x: Tensor  # The activation or its gradient.
    statistics: Tensor | None = None  # The softmax's, between chunks that share the head. Tensor ranks hold them whole.


class Boundary:
    """This rank's side of the boundary with the stage `other`, for logical tensors of `shape` [s, b, h]."""

    def __init__(self, context: ParallelContext, other: Stage, shape: tuple[int, int, int], dtype: torch.dtype) -> None:
        seq_length, samples, self._hidden_size = shape
        stage, rank = context.place.stage, context.world.rank
        boxes = stage.boundary(seq_length, samples)[rank]
        theirs = {peer: [Piece("", box) for box in held] for peer, held in other.boundary(seq_length, samples).items()}
        # Both sides' boxes are disjoint, so the same transfers serve both directions.
        self._transfers = transfers([Piece("", box) for box in boxes], theirs)
        self._runs, self._samples = [len(run) for run, _ in boxes], len(boxes[0][1])
        self._context, self._dtype = context, dtype
        self._tokens = stage.tokens(stage.lengths(seq_length)[context.place.cp_rank])
        self._replicated = not stage.sequence_parallel

    def send(self, tensors: StageTensors) -> Pending[None]:
        world = self._context.world
        sends = [world.exchange(self._messages(tensors.x, self._replicated), [])]
        if tensors.statistics is not None:
            sends.append(world.exchange(self._messages(tensors.statistics, replicated=True), []))
        return Pending(sends, lambda: None)

    def receive(self, with_statistics: bool) -> Pending[StageTensors]:
        arrivals = [self._receive(self._hidden_size, self._dtype, self._replicated)]
        if with_statistics:
            arrivals.append(self._receive(STATISTICS, accumulation_dtype(self._dtype), replicated=True))
        return Pending([], lambda: StageTensors(*(arrival.wait() for arrival in arrivals)))

    def _receive(self, width: int, dtype: torch.dtype, replicated: bool) -> Pending[Tensor]:
        """Each tensor rank gets its own tokens. If they are `replicated`, the ranks then gather them."""
        length = self._tokens[-1].stop if replicated else sum(self._runs)
        arrival = torch.empty(length, self._samples, width, dtype=dtype, device=self._context.device)

        def finish() -> Tensor:
            if replicated:
                self._context.tensor.all_gather(self._mine(arrival), self._tokens, out=arrival, blocking=True).wait()
            return arrival

        return Pending([self._context.world.exchange([], self._messages(arrival, replicated))], finish)

    def _messages(self, x: Tensor, replicated: bool) -> list[Message]:
        return messages(self._transfers, (self._mine(x) if replicated else x).split(self._runs))

    def _mine(self, x: Tensor) -> Tensor:
        return rows(x, self._tokens[self._context.tensor.rank])
