"""The one executor, which runs any list of actions."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from megasp.model._decoder import Batch, Decoder
from megasp.mpu._context import ParallelContext
from megasp.mpu._group import Pending, ready
from megasp.mpu._weight_gradients import Backlog
from megasp.pipeline._boundary import Boundary
from megasp.pipeline._schedules import Action, Backward, Compute, Exchange, Forward, Weights


class Executor:
    def __init__(
        self, decoder: Decoder, context: ParallelContext, shape: tuple[int, int, int], dtype: torch.dtype
    ) -> None:
        """`shape` is a whole micro-batch's [s, b, h]."""
        self._decoder, self._context = decoder, context
        self._stage = context.place.stage
        self._backlog = Backlog()
        for parameter in decoder.parameters():
            parameter.backlog = self._backlog  # type: ignore[attr-defined]
        self._boundaries = {
            other.index: Boundary(context, other, shape, dtype)
            for other in context.layout.stages
            if abs(other.index - self._stage.index) == 1
        }

    def run(self, actions: Sequence[Action], batches: Callable[[int], Batch], loss_scale: float = 1.0) -> Tensor:
        """Accumulate the gradients of `loss_scale` times the summed loss.

        Returns this rank's share of [summed loss, scored tokens]. The shares add up over the world.
        """
        stage = self._stage
        totals = torch.zeros(2, dtype=torch.float64, device=self._context.device)
        arriving: dict[Compute, Pending[Tensor | None]] = {}
        leaving: dict[Compute, Tensor | None] = {}
        graphs: dict[int, tuple[Tensor | None, Tensor]] = {}
        put_off: dict[int, list[Callable[[], None]]] = {a.micro_batch: [] for a in actions if isinstance(a, Weights)}
        in_flight: Pending[Tensor | None] = ready(None)

        def forward(action: Forward) -> None:
            batch, x = batches(action.micro_batch), arriving.pop(action, ready(None)).wait()
            out = self._decoder(x if x is None else x.requires_grad_(), batch)
            if stage.last:
                out = self._decoder.losses(out, batch.labels).sum(dtype=totals.dtype)
                totals.add_(torch.stack([out.detach(), (batch.labels >= 0).sum(dtype=totals.dtype)]))
                out = out * loss_scale
            else:
                leaving[action] = out.detach()
            if out.requires_grad:
                graphs[action.micro_batch] = x, out

        def backward(action: Backward) -> None:
            x, out = graphs.pop(action.micro_batch)
            later = put_off.get(action.micro_batch)
            with nullcontext() if later is None else self._backlog.holding(later):
                out.backward(arriving.pop(action, ready(None)).wait())
            if x is not None:
                leaving[action] = x.grad

        for action in actions:
            match action:
                case Forward():
                    forward(action)
                case Backward():
                    backward(action)
                case Weights(micro_batch):
                    products = put_off.pop(micro_batch)
                    while products:
                        products.pop()()
                case Exchange(peer, send, receive):  # It goes on behind the actions that do not need it.
                    in_flight.wait()
                    in_flight = self._boundaries[peer].exchange(leaving.pop(send) if send else None, bool(receive))
                    if receive:
                        arriving[receive], in_flight = in_flight, ready(None)
        in_flight.wait()
        return totals if self._context.tensor.rank == 0 else totals.zero_()
