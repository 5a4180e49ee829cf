"""The one executor, which runs any list of actions."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from megasp.model.decoder import Batch, Decoder
from megasp.mpu.context import ParallelContext
from megasp.mpu.group import Pending, ready
from megasp.mpu.output_head import SavedLogits
from megasp.mpu.weight_gradients import WeightGradJob, WeightGradStore
from megasp.pipeline.boundary import Boundary, StageTensors
from megasp.pipeline.schedules import Action, Compute, Receive, Send

_SENDS_IN_FLIGHT = 2


class _Graph(NamedTuple):
    """A forward pass that awaits its backward pass."""

    x: Tensor | None
    out: Tensor
    from_loss: StageTensors | None = None  # The gradient of `out`, in the model's last chunk.
    logits: SavedLogits | None = None  # In an earlier chunk that has some of the head.


class Executor:
    def __init__(
        self, decoder: Decoder, context: ParallelContext, shape: tuple[int, int, int], dtype: torch.dtype
    ) -> None:
        """`shape` is a whole micro-batch's [s, b, h]."""
        self._decoder, self._context = decoder, context
        self._chunks, stage = context.layout.chunks, context.place.stage
        self._weight_grad_store = WeightGradStore()
        for parameter in decoder.parameters():
            parameter.weight_grad_store = self._weight_grad_store  # type: ignore[attr-defined]
        neighbours = {c.stage for c in self._chunks for own in stage.chunks if abs(c.number - own.number) == 1}
        self._boundaries = {
            other: Boundary(context, context.layout.stages[other], shape, dtype) for other in neighbours - {stage.index}
        }

    def run(self, actions: Sequence[Action], batches: Callable[[], Batch], loss_scale: float = 1.0) -> Tensor:
        """Accumulate the gradients of `loss_scale` times the summed loss. `batches` gives the next micro-batch.

        Returns this rank's share of [summed loss, scored tokens]. The shares add up over the world.
        """
        own, decoder = self._context.place.stage.chunks, self._decoder
        totals = torch.zeros(2, dtype=torch.float64, device=self._context.device)
        begun: dict[int, Batch] = {}
        results: dict[
            Compute | None, Pending[StageTensors]
        ] = {}  # By the pass that made them, here or on another stage.
        graphs: dict[tuple[int, int], _Graph] = {}
        deferred: dict[tuple[int, int], list[WeightGradJob]] = {
            action[1:]: [] for action in actions if isinstance(action, Compute) and action.kind == "weights"
        }
        sending: deque[Pending[None]] = deque()

        def forward(action: Compute, arrived: StageTensors | None) -> None:
            chunk = self._chunks[action.chunk]
            if chunk == own[0]:
                begun[action.micro_batch] = batches()
            batch = begun.pop(action.micro_batch) if chunk == own[-1] else begun[action.micro_batch]
            x, statistics = (arrived.x.requires_grad_(), arrived.statistics) if arrived else (None, None)
            out, from_loss, logits = decoder(x, batch, chunk=chunk), None, None
            if chunk.head:
                out, head = decoder.before_head(out, len(batch.labels))
                if chunk.last:
                    losses, statistics, grad = head.losses(out, batch.labels, loss_scale, statistics)
                    scored = (batch.labels >= 0).sum(dtype=totals.dtype)
                    totals.add_(torch.stack([losses.sum(dtype=totals.dtype), scored]))
                    from_loss = None if grad is None else StageTensors(grad, statistics)
                else:
                    statistics, logits = head.begin(out, batch.labels, statistics)
            if not chunk.last:
                results[action] = ready(StageTensors(out.detach(), statistics))
            if torch.is_grad_enabled():
                graphs[action[1:]] = _Graph(x, out, from_loss, logits)

        def backward(action: Compute, arrived: StageTensors | None) -> None:
            x, out, from_loss, logits = graphs.pop(action[1:])
            arrived = arrived or from_loss
            assert arrived is not None
            grad, statistics = arrived
            with self._weight_grad_store.backward_pass(deferred.get(action[1:])):
                if logits:
                    assert statistics is not None
                    grad = logits.backward(statistics, loss_scale).add_(grad)
                    del logits
                out.backward(grad)
            if x is not None:
                assert x.grad is not None
                results[action] = ready(StageTensors(x.grad, statistics if self._crosses_head(action) else None))

        def weights(action: Compute, _: None) -> None:
            gemms = deferred.pop(action[1:])[::-1]
            while gemms:  # Each frees its tensors as it ends.
                gemms.pop()()

        def compute(action: Compute) -> None:
            source = action.source(len(self._chunks))
            with record_function("wait for input"):
                arrived = results.pop(source).wait() if source else None
            with record_function(f"{action.kind} {action.micro_batch}, chunk {action.chunk}"):
                passes[action.kind](action, arrived)

        passes: dict[str, Callable[..., None]] = {"forward": forward, "backward": backward, "weights": weights}
        for action in actions:
            match action:
                case Compute():
                    compute(action)
                case Receive(result_of, stage):
                    results[result_of] = self._boundaries[stage].receive(self._crosses_head(result_of))
                case Send(result_of, stage):
                    with record_function(f"send to stage {stage}"):
                        sending.append(self._boundaries[stage].send(results.pop(result_of).wait()))
                        if len(sending) > _SENDS_IN_FLIGHT:
                            sending.popleft().wait()
        for pending in sending:
            pending.wait()
        return totals if self._context.tensor.rank == 0 else totals.zero_()

    def _crosses_head(self, compute: Compute) -> bool:
        """Whether the pass's result goes from one chunk with some of the head to another."""
        earlier = compute.chunk - (compute.kind == "backward")
        return self._chunks[earlier].head is not None
