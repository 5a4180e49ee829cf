"""Flat weight and gradient buffers, and their two hops to and from the owners (see `layout/_owners.py`)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megasp.kernels._products import wide
from megasp.layout._boxes import Route, numel, shape_of
from megasp.layout._owners import Ownership, Segment
from megasp.model._decoder import Decoder
from megasp.mpu._context import ParallelContext
from megasp.mpu._group import rows
from megasp.mpu._reshard import messages


def views(flat: Tensor, segments: Sequence[Segment]) -> list[Tensor]:
    return [flat[s.offset : s.offset + numel(s.box)].view(shape_of(s.box)) for s in segments]


def _move_to_main_grad(parameter: Tensor) -> None:
    """Linears and the embedding add into `main_grad` themselves. Norms and biases arrive by autograd."""
    if parameter.grad is not None:
        parameter.main_grad.add_(parameter.grad)  # type: ignore[attr-defined]
        parameter.grad = None


class FlatBuffers:
    def __init__(self, decoder: Decoder, ownership: Ownership, context: ParallelContext, dtype: torch.dtype) -> None:
        self.ownership, self._context = ownership, context
        plan = ownership.buffer
        self.weights = torch.zeros(plan.size, device=context.device, dtype=dtype)
        self.grads = torch.zeros(plan.size, device=context.device, dtype=wide(dtype))

        def window(flat: Tensor, name: str, shape: torch.Size) -> Tensor:
            return flat[plan.offsets[name] :][: shape.numel()].view(shape)

        decoder.bind(lambda name, shape: window(self.weights, name, shape))
        for name, parameter in decoder.named_parameters():
            parameter.main_grad = window(self.grads, name, parameter.shape)  # type: ignore[attr-defined]
            parameter.register_post_accumulate_grad_hook(_move_to_main_grad)
        self._weight_parts = views(self.weights, ownership.parts)
        self._grad_parts = views(self.grads, ownership.parts)

    def collect_gradients(self) -> None:
        """Leave each element's whole gradient with its owner."""
        plan = self.ownership.buffer
        for bucket in plan.buckets:
            self._context.copies.reduce_scatter(rows(self.grads, bucket), plan.slices(bucket), in_place=True).wait()
        self._move(self.ownership.collect, self._grad_parts, add=True)

    def publish_weights(self) -> None:
        """Copy each element from its owner to all its holders."""
        self._move(self.ownership.publish, self._weight_parts, add=False)
        plan, copies = self.ownership.buffer, self._context.copies
        gathers = []
        for bucket in plan.buckets:
            weights, slices = rows(self.weights, bucket), plan.slices(bucket)
            gathers.append(copies.all_gather(rows(weights, slices[copies.rank]), slices, out=weights))
        for gather in gathers:
            gather.wait()

    def _move(self, route: Route, parts: list[Tensor], add: bool) -> None:
        self._context.world.exchange(messages(route.sends, parts), messages(route.receives, parts), add).wait()
