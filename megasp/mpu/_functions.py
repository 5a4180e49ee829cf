"""The autograd functions behind the parallel layers.

`tokens` is each rank's range of the sequence under sequence parallelism. Without it, `tokens` is None,
and every rank holds the whole activation and its whole gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megasp.kernels._products import add_product, add_rows
from megasp.layout._split import Ranges
from megasp.mpu._group import Group, Pending, ready, rows


def _gather(x: Tensor, group: Group, tokens: Ranges | None) -> Pending[Tensor]:
    return ready(x) if tokens is None else group.all_gather(x, tokens)


def _sum(x: Tensor, group: Group, tokens: Ranges | None) -> Pending[Tensor]:
    return group.all_reduce(x) if tokens is None else group.reduce_scatter(x, tokens)


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _weight_gradient(weight: Tensor, grad: Tensor, x: Tensor) -> Tensor | None:
    """Add into `weight.main_grad` where there is one. Otherwise the gradient goes to autograd."""
    if not weight.requires_grad:
        return None
    if hasattr(weight, "main_grad"):
        add_product(weight.main_grad, _matrix(grad).T, _matrix(x))
        return None
    return _matrix(grad).T @ _matrix(x)


class ColumnLinear(torch.autograd.Function):
    """[s/t, b, in] -> [s, b, out/t]. Only the sequence shard is saved, and backward gathers it again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, tokens: Ranges | None
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.group, ctx.tokens = weight, group, tokens
        return F.linear(_gather(x, group, tokens).wait(), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Each collective runs behind the product that follows it.
        gathering = _gather(ctx.saved_tensors[0], ctx.group, ctx.tokens)
        partial = grad @ ctx.weight
        x = gathering.wait()
        summing = _sum(partial, ctx.group, ctx.tokens)
        weight_grad = _weight_gradient(ctx.weight, grad, x)
        bias_grad = _matrix(grad).sum(0) if ctx.needs_input_grad[2] else None
        return summing.wait(), weight_grad, bias_grad, None, None


class RowLinear(torch.autograd.Function):
    """[s, b, in/t] -> [s/t, b, out]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: Group, tokens: Ranges | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.group, ctx.tokens = weight, group, tokens
        return _sum(F.linear(x, weight), group, tokens).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = _gather(grad, ctx.group, ctx.tokens).wait()
        return grad @ ctx.weight, _weight_gradient(ctx.weight, grad, ctx.saved_tensors[0]), None, None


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
