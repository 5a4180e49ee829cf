"""The autograd functions behind the parallel layers.

`tokens` is each rank's range of the sequence under sequence parallelism. Without it, `tokens` is None,
and every rank holds the whole activation and its whole gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megasp.kernels._products import add_rows
from megasp.layout._split import Ranges
from megasp.mpu._group import Group, Pending, ready, rows
from megasp.mpu._weight_gradients import count_term, weight_gradient


def _gather(x: Tensor, group: Group, tokens: Ranges | None) -> Pending[Tensor]:
    return ready(x) if tokens is None else group.all_gather(x, tokens)


def _sum(x: Tensor, group: Group, tokens: Ranges | None) -> Pending[Tensor]:
    return group.all_reduce(x) if tokens is None else group.reduce_scatter(x, tokens)


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _others(tokens: Ranges, rank: int) -> list[range]:
    """The tokens before and after a rank's own."""
    return [span for span in (range(tokens[rank].start), range(tokens[rank].stop, tokens[-1].stop)) if span]


def _multiply(x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(_matrix(x), matrix, out=_matrix(out))
    else:
        torch.addmm(bias, _matrix(x), matrix, out=_matrix(out))


def _gather_and_multiply(
    x: Tensor, matrix: Tensor, bias: Tensor | None, group: Group, tokens: Ranges | None
) -> tuple[Tensor, Tensor]:
    """Return all of `x`, and its product. This rank's tokens are multiplied while the others' arrive."""
    matrix, bias = matrix.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if tokens is None:
        return x, F.linear(x, matrix.T, bias)
    gathering = group.all_gather(x, tokens)
    out = x.new_empty(tokens[-1].stop, *x.shape[1:-1], matrix.shape[1])
    _multiply(x, matrix, bias, rows(out, tokens[group.rank]))
    x = gathering.wait()
    for span in _others(tokens, group.rank):
        _multiply(rows(x, span), matrix, bias, rows(out, span))
    return x, out


def _multiply_and_sum(x: Tensor, matrix: Tensor, group: Group, tokens: Ranges | None) -> Tensor:
    """The ranks' sum of `x @ matrix`. This rank's tokens are multiplied last, while the others' leave."""
    matrix = matrix.to(x.dtype)
    if tokens is None:
        return group.all_reduce(x @ matrix).wait()
    partial = x.new_empty(*x.shape[:-1], matrix.shape[1])
    for span in _others(tokens, group.rank):
        _multiply(rows(x, span), matrix, None, rows(partial, span))
    rows(partial, tokens[group.rank]).zero_()
    summing = group.reduce_scatter(partial, tokens, in_place=True)
    return (rows(x, tokens[group.rank]) @ matrix).add_(summing.wait())


class ColumnLinear(torch.autograd.Function):
    """[s/t, b, in] -> [s, b, out/t]. Only the sequence shard is saved, and backward gathers it again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, tokens: Ranges | None
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.group, ctx.tokens = weight, group, tokens
        return _gather_and_multiply(x, weight.T, bias, group, tokens)[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Each collective runs behind the product that follows it.
        gathering = _gather(ctx.saved_tensors[0], ctx.group, ctx.tokens)
        partial = grad @ ctx.weight.to(grad.dtype)
        x = gathering.wait()
        summing = _sum(partial, ctx.group, ctx.tokens)
        weight_grad = weight_gradient(ctx.weight, grad, x)
        bias_grad = _matrix(grad).sum(0) if ctx.needs_input_grad[2] else None
        return summing.wait(), weight_grad, bias_grad, None, None


class RowLinear(torch.autograd.Function):
    """[s, b, in/t] -> [s/t, b, out]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: Group, tokens: Ranges | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.group, ctx.tokens = weight, group, tokens
        return _multiply_and_sum(x, weight.T, group, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, input_grad = _gather_and_multiply(grad, ctx.weight, None, ctx.group, ctx.tokens)
        return input_grad, weight_gradient(ctx.weight, grad, ctx.saved_tensors[0]), None, None


class Lookup(torch.autograd.Function):
    """[s, b] -> [s/t, b, h], from a table whose rows start at id `first`."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, first: int, group: Group, tokens: Ranges | None) -> Tensor:
        index = (ids - first).clamp(0, len(weight) - 1)
        elsewhere = (index + first != ids).unsqueeze(-1)
        ctx.save_for_backward(index, elsewhere)
        ctx.weight, ctx.group, ctx.tokens = weight, group, tokens
        return _sum(F.embedding(index, weight).masked_fill_(elsewhere, 0), group, tokens).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, elsewhere = ctx.saved_tensors
        grad = _gather(grad, ctx.group, ctx.tokens).wait().masked_fill(elsewhere, 0)
        fused = hasattr(ctx.weight, "main_grad")
        total = ctx.weight.main_grad if fused else torch.zeros_like(ctx.weight)
        add_rows(total, index.flatten(), _matrix(grad))
        count_term(ctx.weight)
        return None, None if fused else total, None, None, None


class SumGradient(torch.autograd.Function):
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
