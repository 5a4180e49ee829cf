"""The autograd functions behind the parallel layers.

`tokens` is each rank's range of the sequence under sequence parallelism. Without it, `tokens` is None,
and every rank holds the whole activation and its whole gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megasp.kernels._products import Products, add_rows
from megasp.layout._split import Ranges
from megasp.mpu._group import Group, Pending, ready, rows
from megasp.mpu._weight_gradients import count_term, weight_gradient

_CHUNK_ROWS = 1024  # A GPU loses more on a product of fewer tokens than it gains by hiding a transfer behind it.
_stretch = 1.0  # Not a thread's own: a GPU's backward pass runs in another.


@contextmanager
def as_if_longer(factor: float) -> Iterator[None]:
    """Choose between the ring and a collective as for sequences `factor` times as long."""
    global _stretch
    before, _stretch = _stretch, factor
    try:
        yield
    finally:
        _stretch = before


def gather_tokens(x: Tensor, group: Group, tokens: Ranges | None) -> Pending[Tensor]:
    return ready(x) if tokens is None else group.all_gather(x, tokens)


def sum_tokens(x: Tensor, group: Group, tokens: Ranges | None) -> Pending[Tensor]:
    return group.all_reduce(x) if tokens is None else group.reduce_scatter(x, tokens)


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Multiply:
    """One product of a linear, to `width` features, for any tokens. `product` takes matrices, in and out."""

    def __init__(self, product: Callable[[Tensor, Tensor | None], Tensor], width: int) -> None:
        self._product, self.width = product, width

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        matrix = self._product(_matrix(x), None if out is None else _matrix(out))
        # As in `matmul`. Autograd would forbid in-place changes to a view that a function returns.
        return torch.ops.aten._unsafe_view.default(matrix, (*x.shape[:-1], self.width))


def _forward(products: Products, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> _Multiply:
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    return _Multiply(lambda x, out: products.forward(x, weight, bias, out), weight.shape[0])


def _backward(products: Products, weight: Tensor, dtype: torch.dtype) -> _Multiply:
    weight = weight.to(dtype)
    return _Multiply(lambda grad, out: products.backward(grad, weight, out), weight.shape[1])


def _ring(x: Tensor, group: Group, tokens: Ranges | None) -> list[range] | None:
    """This rank's tokens, then those of each rank before it. None if one collective is faster. All ranks agree."""
    if tokens is None:
        return None
    if group.prefers_collectives and min(map(len, tokens)) * prod(x.shape[1:-1]) * _stretch < _CHUNK_ROWS:
        return None
    return [tokens[group.rank - step] for step in range(group.size)]


def _pass_on(x: Tensor, arrival: Tensor, group: Group) -> Pending[Tensor]:
    following, previous = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    return group.exchange([(following, x)], [(previous, arrival)]).then(arrival)


def _gather_and_multiply(x: Tensor, multiply: _Multiply, group: Group, tokens: Ranges | None) -> tuple[Tensor, Tensor]:
    """Return all of `x`, and its product. Each rank's tokens are multiplied while the next rank's arrive."""
    if not (spans := _ring(x, group, tokens)):
        x = gather_tokens(x, group, tokens).wait()
        return x, multiply(x)
    whole, out = (x.new_empty(sum(map(len, spans)), *x.shape[1:-1], width) for width in (x.shape[-1], multiply.width))
    x = rows(whole, spans[0]).copy_(x)
    for span, following in pairwise(spans):
        arriving = _pass_on(x, rows(whole, following), group)
        multiply(x, rows(out, span))
        x = arriving.wait()
    multiply(x, rows(out, spans[-1]))
    return whole, out


def _multiply_and_sum(x: Tensor, multiply: _Multiply, group: Group, tokens: Ranges | None) -> Tensor:
    """The ranks' sum of the product. Each rank's sum goes round and ends at home, behind the next term's product."""
    if not (spans := _ring(x, group, tokens)):
        return sum_tokens(multiply(x), group, tokens).wait()
    total = multiply(rows(x, spans[1]))
    for span in (*spans[2:], spans[0]):
        arriving = _pass_on(total, total.new_empty(len(span), *total.shape[1:]), group)
        total = multiply(rows(x, span)).add_(arriving.wait())
    return total


class ColumnLinear(torch.autograd.Function):
    """[s/t, b, in] -> [s, b, out/t]. Only the sequence shard is saved, and backward gathers it again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: Group,
        tokens: Ranges | None,
        products: Products,
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.group, ctx.tokens, ctx.products = weight, group, tokens, products
        return _gather_and_multiply(x, _forward(products, weight, bias, x.dtype), group, tokens)[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Each collective runs behind the product that follows it.
        gathering = gather_tokens(ctx.saved_tensors[0], ctx.group, ctx.tokens)
        partial = _backward(ctx.products, ctx.weight, grad.dtype)(grad)
        x = gathering.wait()
        summing = sum_tokens(partial, ctx.group, ctx.tokens)
        weight_grad = weight_gradient(ctx.weight, grad, x, ctx.products)
        bias_grad = _matrix(grad).sum(0) if ctx.needs_input_grad[2] else None
        return summing.wait(), weight_grad, bias_grad, None, None, None


class RowLinear(torch.autograd.Function):
    """[s, b, in/t] -> [s/t, b, out]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: Group, tokens: Ranges | None, products: Products) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.group, ctx.tokens, ctx.products = weight, group, tokens, products
        return _multiply_and_sum(x, _forward(products, weight, None, x.dtype), group, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        multiply = _backward(ctx.products, ctx.weight, grad.dtype)
        grad, input_grad = _gather_and_multiply(grad, multiply, ctx.group, ctx.tokens)
        return input_grad, weight_gradient(ctx.weight, grad, ctx.saved_tensors[0], ctx.products), None, None, None


class Lookup(torch.autograd.Function):
    """[s, b] -> [s/t, b, h], from a table whose rows start at id `first`."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, first: int, group: Group, tokens: Ranges | None) -> Tensor:
        # Other ranks' ids add zeros. They are spread out, because a GPU adds one row's terms one after another.
        index = (ids - first) % len(weight)
        elsewhere = (index + first != ids).unsqueeze(-1)
        ctx.save_for_backward(index, elsewhere)
        ctx.weight, ctx.group, ctx.tokens = weight, group, tokens
        return sum_tokens(F.embedding(index, weight).masked_fill_(elsewhere, 0), group, tokens).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, elsewhere = ctx.saved_tensors
        grad = gather_tokens(grad, ctx.group, ctx.tokens).wait().masked_fill(elsewhere, 0)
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
