"""The autograd functions behind the parallel layers.

`sp_ranges` is each rank's range of the sequence under sequence parallelism. Without it, `sp_ranges` is None,
and every rank holds the whole activation and its whole gradient.

In backward, every collective overlaps with a GEMM. In forward, there is no other GEMM to overlap with, so with
`ring_overlap` a linear cuts its own into one piece for each rank's tokens, and passes those round a ring.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megasp.kernels.gemm import LinearGemms, add_rows
from megasp.layout.split import Ranges
from megasp.mpu.group import Group, Pending, ready, rows
from megasp.mpu.weight_gradients import notify_gradient, run_overlapped_wgrad, weight_gradient


def all_gather_sequence(x: Tensor, group: Group, sp_ranges: Ranges | None, blocking: bool = False) -> Pending[Tensor]:
    return ready(x) if sp_ranges is None else group.all_gather(x, sp_ranges, blocking=blocking)


def reduce_over_tp(x: Tensor, group: Group, sp_ranges: Ranges | None, blocking: bool = False) -> Pending[Tensor]:
    return group.all_reduce(x, blocking) if sp_ranges is None else group.reduce_scatter(x, sp_ranges, blocking=blocking)


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Gemm:
    """One GEMM of a linear, to `width` features, for any tokens. `gemm` takes matrices, in and out."""

    def __init__(self, gemm: Callable[[Tensor, Tensor | None], Tensor], width: int) -> None:
        self._gemm, self.width = gemm, width

    def __call__(self, x: Tensor, out: Tensor | None = None, cast: Any = None) -> Tensor:
        """`cast` is `x` as the provider has cast it already."""
        matrix = self._gemm(_matrix(x) if cast is None else cast, None if out is None else _matrix(out))
        # As in `matmul`. Autograd would forbid in-place changes to a view that a function returns.
        return torch.ops.aten._unsafe_view.default(matrix, (*x.shape[:-1], self.width))


def _forward(gemms: LinearGemms, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> _Gemm:
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    return _Gemm(lambda x, out: gemms.forward(x, weight, bias, out), weight.shape[0])


def _backward(gemms: LinearGemms, weight: Tensor, dtype: torch.dtype) -> _Gemm:
    weight = weight.to(dtype)
    return _Gemm(lambda grad, out: gemms.backward(grad, weight, out), weight.shape[1])


def _ring_order(group: Group, sp_ranges: Ranges) -> list[range]:
    """This rank's tokens, then those of each rank before it."""
    return [sp_ranges[group.rank - step] for step in range(group.size)]


def _pass_on(x: Tensor, arrival: Tensor, group: Group) -> Pending[Tensor]:
    following, previous = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    return group.exchange([(following, x)], [(previous, arrival)]).then(arrival)


def _gather_in_ring(
    x: Tensor, multiply: _Gemm, group: Group, sp_ranges: Ranges, meanwhile: Callable[[], None] = lambda: None
) -> tuple[Tensor, Tensor]:
    """Return all of `x`, and the GEMM's output. Each rank's tokens are multiplied while the next rank's arrive."""
    spans = _ring_order(group, sp_ranges)
    whole, out = (x.new_empty(sp_ranges[-1].stop, *x.shape[1:-1], width) for width in (x.shape[-1], multiply.width))
    x = rows(whole, spans[0]).copy_(x)
    for span, following in pairwise(spans):
        arriving = _pass_on(x, rows(whole, following), group)
        multiply(x, rows(out, span))
        meanwhile()
        x = arriving.wait()
    multiply(x, rows(out, spans[-1]))
    return whole, out


def _sum_in_ring(x: Tensor, multiply: _Gemm, group: Group, sp_ranges: Ranges) -> Tensor:
    """A GEMM and a ring reduce-scatter of its output. Each partial sum is sent on while the next GEMM runs."""
    spans = _ring_order(group, sp_ranges)
    total = multiply(rows(x, spans[1]))
    for span in (*spans[2:], spans[0]):
        arriving = _pass_on(total, total.new_empty(len(span), *total.shape[1:]), group)
        total = multiply(rows(x, span)).add_(arriving.wait())
    return total


class LinearCall(NamedTuple):
    """How one call of a linear runs."""

    group: Group
    sp_ranges: Ranges | None
    ring_overlap: bool  # As --tp-comm-overlap.
    gemms: LinearGemms
    saves_cast: bool  # Backward may get the input as the forward GEMM read it, in place of `x` itself.


def _multiply_and_save(ctx: Any, x: Tensor, multiply: _Gemm, call: LinearCall) -> Tensor:
    """For an input that is whole on this rank, so that one cast can serve the forward GEMM and the weight gradient."""
    wanted = call.saves_cast and ctx.needs_input_grad[0]
    ctx.cast = call.gemms.cast_input(_matrix(x)) if wanted else None
    out = multiply(x, cast=ctx.cast)
    ctx.save_for_backward(*(ctx.cast.take_saved() if ctx.cast else [x]))
    return out


def _saved_input(ctx: Any) -> Any:
    """As a matrix, or as its cast."""
    cast, ctx.cast = ctx.cast, None  # The graph may outlive this pass.
    if cast is None:
        return _matrix(ctx.saved_tensors[0])
    cast.restore(ctx.saved_tensors)
    return cast


class ColumnLinearFunction(torch.autograd.Function):
    """[s/t, b, in] -> [s, b, out/t]. Only the sequence shard is saved, and backward gathers it again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: LinearCall) -> Tensor:
        ctx.weight, ctx.call = weight, call
        multiply = _forward(call.gemms, weight, bias, x.dtype)
        if call.sp_ranges is None:
            return _multiply_and_save(ctx, x, multiply, call)
        ctx.save_for_backward(x)
        if call.ring_overlap:
            return _gather_in_ring(x, multiply, call.group, call.sp_ranges)[1]
        return multiply(call.group.all_gather(x, call.sp_ranges, blocking=True).wait())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Each collective overlaps with the GEMM that follows it.
        group, sp_ranges, _, gemms, _ = ctx.call
        gathering = None if sp_ranges is None else group.all_gather(ctx.saved_tensors[0], sp_ranges)
        cast = gemms.cast_grad(_matrix(grad))
        partial = _backward(gemms, ctx.weight, grad.dtype)(grad, cast=cast)
        x = _saved_input(ctx) if gathering is None else _matrix(gathering.wait())
        summing = reduce_over_tp(partial, group, sp_ranges)
        weight_grad = weight_gradient(ctx.weight, cast, x, gemms)
        bias_grad = _matrix(grad).sum(0) if ctx.needs_input_grad[2] else None
        return summing.wait(), weight_grad, bias_grad, None


class RowLinearFunction(torch.autograd.Function):
    """[s, b, in/t] -> [s/t, b, out]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, call: LinearCall) -> Tensor:
        ctx.weight, ctx.call, ctx.cast = weight, call, None
        multiply = _forward(call.gemms, weight, None, x.dtype)
        if call.sp_ranges and call.ring_overlap:
            ctx.save_for_backward(x)
            return _sum_in_ring(x, multiply, call.group, call.sp_ranges)
        partial = _multiply_and_save(ctx, x, multiply, call)
        return reduce_over_tp(partial, call.group, call.sp_ranges, blocking=True).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # dgrad and wgrad both need the gathered gradient. So the all-gather overlaps with the pending wgrad of the
        # row-parallel linear that ran backward last, and this wgrad is left for the next all-gather.
        (group, sp_ranges, ring_overlap, gemms, _), weight = ctx.call, ctx.weight
        multiply = _backward(gemms, weight, grad.dtype)
        if sp_ranges and ring_overlap:
            grad, input_grad = _gather_in_ring(grad, multiply, group, sp_ranges, lambda: run_overlapped_wgrad(weight))
            cast = _matrix(grad)
        else:
            gathering = all_gather_sequence(grad, group, sp_ranges)
            run_overlapped_wgrad(weight)
            grad = gathering.wait()
            cast = gemms.cast_grad(_matrix(grad))
            input_grad = multiply(grad, cast=cast)
        return (
            input_grad,
            weight_gradient(weight, cast, _saved_input(ctx), gemms, overlap_next_gather=bool(sp_ranges)),
            None,
        )


class VocabParallelLookup(torch.autograd.Function):
    """[s, b] -> [s/t, b, h], from a table whose rows start at id `first`."""

    @staticmethod
    def forward(
        ctx: Any,
        ids: Tensor,
        weight: Tensor,
        first: int,
        group: Group,
        sp_ranges: Ranges | None,
        padding_id: int | None = None,
    ) -> Tensor:
        # Other ranks' ids add zeros. They are spread over the rows, because a GPU adds one row's terms in series.
        index = (ids - first) % len(weight)
        elsewhere = (index + first != ids).unsqueeze(-1)
        no_gradient = elsewhere if padding_id is None else elsewhere | (ids == padding_id).unsqueeze(-1)
        ctx.save_for_backward(index, no_gradient)
        ctx.weight, ctx.group, ctx.sp_ranges = weight, group, sp_ranges
        return reduce_over_tp(
            F.embedding(index, weight).masked_fill_(elsewhere, 0), group, sp_ranges, blocking=True
        ).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, no_gradient = ctx.saved_tensors
        gathering = all_gather_sequence(grad, ctx.group, ctx.sp_ranges)
        run_overlapped_wgrad(ctx.weight)
        grad = gathering.wait().masked_fill(no_gradient, 0)
        fused = hasattr(ctx.weight, "main_grad")
        total = ctx.weight.main_grad if fused else torch.zeros_like(ctx.weight)
        add_rows(total, index.flatten(), _matrix(grad))
        notify_gradient(ctx.weight)
        return None, None if fused else total, None, None, None, None


class AllReduce(torch.autograd.Function):
    """The ranks' sum, where each then applies it to its own shard. So its gradient is the ranks' sum too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_reduce(x.clone(), blocking=True).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_reduce(grad.clone(), blocking=True).wait(), None


class CopyToTPRegion(torch.autograd.Function):
    """The identity, for a replicated tensor that each rank applies to different data."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_reduce(grad.clone()).wait(), None


class GatherFeatures(torch.autograd.Function):
    """[..., f/t] -> [..., f]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, features: Ranges) -> Tensor:
        ctx.mine = features[group.rank]
        return group.all_gather(x.movedim(-1, 0), features).wait().movedim(0, -1).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return rows(grad.movedim(-1, 0), ctx.mine).movedim(0, -1), None, None
