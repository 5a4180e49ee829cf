"""The one executor, which runs any list of actions."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from megasp.model._decoder import Batch, Decoder
from megasp.mpu._context import ParallelContext
from megasp.mpu._group import Pending, ready
from megasp.mpu._weight_gradients import Backlog
from megasp.pipeline._boundary import Boundary
from megasp.pipeline._schedules import Action, Compute, Receive, Send

_SENDS_IN_FLIGHT = 2


class _Graph(NamedTuple):
    """A forward pass that awaits its backward pass."""

    x: Tensor | None
    out: Tensor
    grad: Tensor | None  # Of `out`, where the loss has given it already.


class Executor:
    def __init__(
        self, decoder: Decoder, context: ParallelContext, shape: tuple[int, int, int], dtype: torch.dtype
    ) -> None:
        """`shape` is a whole micro-batch's [s, b, h]."""
        self._decoder, self._context = decoder, context
        self._chunks, stage = context.layout.chunks, context.place.stage
        self._backlog = Backlog()
        for parameter in decoder.parameters():
            parameter.backlog = self._backlog  # type: ignore[attr-defined]
        neighbours = {c.stage for c in self._chunks for own in stage.chunks if abs(c.number - own.number) == 1}
        self._boundaries = {
            other: Boundary(context, context.layout.stages[other], shape, dtype) for other in neighbours - {stage.index}
        }

    def run(self, actions: Sequence[Action], batches: Callable[[], Batch], loss_scale: float = 1.0) -> Tensor:
        """Accumulate the gradients of `loss_scale` times the summed loss. `batches` gives the next micro-batch.

        Returns this rank's share of [summed loss, scored tokens]. The shares add up over the world.
        """
        own = self._context.place.stage.chunks
        totals = torch.zeros(2, dtype=torch.float64, device=self._context.device)
        begun: dict[int, Batch] = {}
        results: dict[Compute | None, Pending[Tensor]] = {}  # By the pass that made them, here or on another stage.
        graphs: dict[tuple[int, int], _Graph] = {}
        put_off: dict[tuple[int, int], list[Callable[[], None]]] = {
            action[1:]: [] for action in actions if isinstance(action, Compute) and action.kind == "weights"
        }
        sending: deque[Pending[None]] = deque()

        def forward(action: Compute, x: Tensor | None) -> None:
            chunk, grad = self._chunks[action.chunk], None
            if chunk == own[0]:
                begun[action.micro_batch] = batches()
            batch = begun.pop(action.micro_batch) if chunk == own[-1] else begun[action.micro_batch]
            out = self._decoder(x if x is None else x.requires_grad_(), batch, chunk=chunk)
            if chunk.last:
                losses, out, grad = self._decoder.losses(out, batch.labels, loss_scale)
                totals.add_(torch.stack([losses.sum(dtype=totals.dtype), (batch.labels >= 0).sum(dtype=totals.dtype)]))
            else:
                results[action] = ready(out.detach())
            if torch.is_grad_enabled():
                graphs[action[1:]] = _Graph(x, out, grad)

        def backward(action: Compute, grad: Tensor | None) -> None:
            graph, later = graphs.pop(action[1:]), put_off.get(action[1:])
            with nullcontext() if later is None else self._backlog.holding(later):
                graph.out.backward(graph.grad if grad is None else grad)
            if graph.x is not None:
                assert graph.x.grad is not None
                results[action] = ready(graph.x.grad)

        def weights(action: Compute, _: None) -> None:
            products = put_off.pop(action[1:])[::-1]
            while products:  # Each frees its tensors as it ends.
                products.pop()()

        def compute(action: Compute) -> None:
            source = action.source(len(self._chunks))
            with record_function("wait for input"):
                x = results.pop(source).wait() if source else None
            with record_function(f"{action.kind} {action.micro_batch}, chunk {action.chunk}"):
                passes[action.kind](action, x)

        passes: dict[str, Callable[..., None]] = {"forward": forward, "backward": backward, "weights": weights}
        for action in actions:
            match action:
                case Compute():
                    compute(action)
                case Receive(result_of, stage):
                    results[result_of] = self._boundaries[stage].receive()
                case Send(result_of, stage):
                    with record_function(f"send to stage {stage}"):
                        sending.append(self._boundaries[stage].send(results.pop(result_of).wait()))
                        if len(sending) > _SENDS_IN_FLIGHT:
                            sending.popleft().wait()
        for pending in sending:
            pending.wait()
        return totals if self._context.tensor.rank == 0 else totals.zero_()
