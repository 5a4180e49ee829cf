"""Flat weight and gradient buffers, and their two hops to and from the owners (see `layout/ownership.py`)."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from megasp.kernels.gemm import accumulation_dtype
from megasp.layout.boxes import Route, numel, shape_of
from megasp.layout.ownership import MOST_IN_FLIGHT, Ownership, Segment
from megasp.model.decoder import Decoder
from megasp.mpu.context import ParallelContext
from megasp.mpu.group import Pending, rows
from megasp.mpu.resharding import messages
from megasp.mpu.weight_gradients import count_term


def views(flat: Tensor, segments: Sequence[Segment]) -> list[Tensor]:
    return [flat[s.offset : s.offset + numel(s.box)].view(shape_of(s.box)) for s in segments]


def _move_to_main_grad(parameter: Tensor) -> None:
    """Linears and the embedding add into `main_grad` themselves. Norms and biases arrive by autograd."""
    if parameter.grad is not None:
        parameter.main_grad.add_(parameter.grad)  # type: ignore[attr-defined]
        parameter.grad = None
        count_term(parameter)


class FlatBuffers:
    """A bucket's gradients start for their owners once its last term is in, behind the rest of the backward pass.
    Its new weights come back behind the next forward pass. Replicas run the same actions, so they start in one order.
    """

    def __init__(self, decoder: Decoder, ownership: Ownership, context: ParallelContext, dtype: torch.dtype) -> None:
        self.ownership, self._context = ownership, context
        plan = ownership.buffer
        self.weights = torch.zeros(plan.size, device=context.device, dtype=dtype)
        self.grads = torch.zeros(plan.size, device=context.device, dtype=accumulation_dtype(dtype))

        def window(flat: Tensor, name: str, shape: torch.Size) -> Tensor:
            # `data` has its own version, or autograd would take a later bucket's arrival for a change of this weight.
            return flat[plan.offsets[name] :][: shape.numel()].view(shape).data

        decoder.bind(lambda name, shape: window(self.weights, name, shape))
        for name, parameter in decoder.named_parameters():
            parameter.main_grad = window(self.grads, name, parameter.shape)  # type: ignore[attr-defined]
            parameter.register_post_accumulate_grad_hook(_move_to_main_grad)
        starts = [bucket.start for bucket in plan.buckets]
        self._bucket_of = {p: bisect_right(starts, plan.offsets[name]) - 1 for name, p in decoder.named_parameters()}
        self._terms = [0] * len(starts)  # For each micro-batch. A tied weight gets two.
        for _, parameter in decoder.named_parameters(remove_duplicate=False):
            self._terms[self._bucket_of[parameter]] += 1
            parameter.on_term = partial(self._count_term, self._bucket_of[parameter])  # type: ignore[attr-defined]
        self._missing = [0] * len(starts)
        self._summing: deque[tuple[Pending[Tensor], int]] = deque()  # With the buckets' sizes.
        self._gathering: deque[Pending[Tensor]] = deque()  # The last buckets, in order.
        decoder.before_use = self._wait_for
        self._weight_parts = views(self.weights, ownership.parts)
        self._grad_parts = views(self.grads, ownership.parts)

    def start_step(self, micro_batches: int) -> None:
        self.grads.zero_()
        self._missing = [terms * micro_batches for terms in self._terms]

    def finish_grad_sync(self) -> None:
        """Leave each element's whole gradient with its owner."""
        assert not any(self._missing)
        while self._summing:
            self._summing.popleft()[0].wait()
        self._move(self.ownership.collect, self._grad_parts, add=True)

    def start_param_sync(self) -> None:
        """Start copying each element from its owner to all its holders."""
        self._move(self.ownership.publish, self._weight_parts, add=False)
        plan, replicas = self.ownership.buffer, self._context.replicas
        for bucket in plan.buckets:
            weights, slices = rows(self.weights, bucket), plan.slices(bucket)
            self._gathering.append(replicas.all_gather(rows(weights, slices[replicas.rank]), slices, out=weights))

    def finish_param_sync(self, buckets: int | None = None) -> None:
        """Of the first `buckets` buckets, or of all."""
        while len(self._gathering) > (0 if buckets is None else len(self._terms) - buckets):
            self._gathering.popleft().wait()

    def _wait_for(self, module: nn.Module) -> None:
        if self._gathering:
            self.finish_param_sync(1 + max(self._bucket_of[parameter] for parameter in module.parameters()))

    def _count_term(self, index: int) -> None:
        self._missing[index] -= 1
        if self._missing[index] == 0:
            plan, bucket = self.ownership.buffer, self.ownership.buffer.buckets[index]
            grads, slices, replicas = rows(self.grads, bucket), plan.slices(bucket), self._context.replicas
            # A collective sums in place. Sends and receives need a buffer for what arrives, so those are limited.
            while not replicas.takes_collective(slices) and self._would_overfill(len(bucket)):
                self._summing.popleft()[0].wait()
            self._summing.append((replicas.reduce_scatter(grads, slices, in_place=True), len(bucket)))

    def _would_overfill(self, size: int) -> bool:
        return len(self._summing) > 1 and size + sum(own for _, own in self._summing) > MOST_IN_FLIGHT

    def _move(self, route: Route, parts: list[Tensor], add: bool) -> None:
        self._context.world.exchange(messages(route.sends, parts), messages(route.receives, parts), add).wait()
