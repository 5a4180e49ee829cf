"""Differentiable splits, gathers, all-to-all and loss reduction, on any axis and for any length.

A split cuts as `torch.tensor_split` does. `sp_group` defaults to the group of `init_sequence_parallel`.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from megasp.config.base import ConfigError
from megasp.kernels.gemm import accumulation_dtype
from megasp.layout.split import Ranges, split
from megasp.mpu.group import Group
from megasp.sequence.exchange import AllToAll, Cuts
from megasp.sequence.parallel_state import group_of
from megasp.sequence.shapes import axis, eager, shards, two_axes

GradScale = Literal["up", "down"] | None
_Move = Callable[[Tensor, Group, int, Ranges], Tensor]


def split_for_sequence_parallel(
    input: Tensor, dim: int, sp_group: dist.ProcessGroup | None = None, grad_scale: GradScale = None
) -> Tensor:
    """This rank's part of `input`, with no communication. The other parts get no gradient on this rank.

    Use it on ids, labels and positions, and on activations when each rank's loss covers only its own part.
    `grad_scale` is as in `gather_forward_split_backward`.
    """
    group, dim = group_of(sp_group), axis(input, dim)
    return _scaled(_take(input, group, dim, split(input.shape[dim], group.size)), group, grad_scale)


@eager
def gather_for_sequence_parallel(
    input: Tensor, dim: int, sp_group: dist.ProcessGroup | None = None, grad_scale: GradScale = None
) -> Tensor:
    """Join the ranks' parts. Each part's gradient is the sum of all the ranks' gradients for it.

    Use it when the ranks go on to do different things with the whole. Under DDP it needs no scale even when they
    all compute the same loss. `grad_scale` is as in `gather_forward_split_backward`.
    """
    return _gather(input, dim, group_of(sp_group), grad_scale, _sum_and_take)


@eager
def split_forward_gather_backward(
    input: Tensor, dim: int, sp_group: dist.ProcessGroup | None = None, grad_scale: GradScale = None
) -> Tensor:
    """This rank's part of an `input` that is equal on all ranks. Every rank gets the whole gradient.

    Under DDP, pass `grad_scale="down"`. `gather_forward_split_backward` says why.
    """
    group = group_of(sp_group)
    (lengths,) = shards(group, [input], dim, "split", grad_scale)
    if len(set(map(len, lengths))) > 1:
        raise ConfigError(f"The ranks' inputs have lengths {[len(n) for n in lengths]}. Give all the same whole.")
    dim = axis(input, dim)
    ranges = split(input.shape[dim], group.size)
    return _scaled(_Pair.apply(input, _take, _join, group, dim, ranges), group, grad_scale)


@eager
def gather_forward_split_backward(
    input: Tensor, dim: int, sp_group: dist.ProcessGroup | None = None, grad_scale: GradScale = None
) -> Tensor:
    """Join the ranks' parts, for work that all ranks then do alike. Each keeps its part of the gradient.

    `grad_scale="up"` multiplies the gradient by the group's size p, and `"down"` divides it by p.

    A scale is needed because DDP averages gradients. A weight that is used on the whole sequence gets its whole
    gradient on every rank, and the average is right. A weight that is used on the parts gets one term on each rank,
    and the average is p times too small. So scale `"up"` here, where the backward pass enters the sharded layers,
    and `"down"` at the `split_forward_gather_backward` where it leaves them.
    """
    return _gather(input, dim, group_of(sp_group), grad_scale, _take)


@eager
def all_to_all(
    input: Tensor,
    sp_group: dist.ProcessGroup | None = None,
    scatter_dim: int = 2,
    gather_dim: int = 1,
    grad_scale: GradScale = None,
) -> Tensor:
    """Switch the sharded axis: `gather_dim` becomes whole, and `scatter_dim` is split.

    The gradient goes back the same way, and needs no scale of its own. `grad_scale` is as in
    `gather_forward_split_backward`.
    """
    group = group_of(sp_group)
    (gathered,) = shards(group, [input], gather_dim, "all_to_all", scatter_dim, grad_scale)
    scatter_dim, gather_dim = two_axes(input, scatter_dim, gather_dim)
    input = _scaled(input, group, grad_scale)
    if group.size == 1:
        return input
    journey = AllToAll(group, scatter_dim, gather_dim, [Cuts(gathered, [split(input.shape[scatter_dim], group.size)])])
    return journey.receive_lot(0, *journey.send_wholes(input))[0]


@eager
def reduce_sequence_parallel_loss(
    mean_loss: Tensor, loss_scale: Tensor | float, sp_group: dist.ProcessGroup | None = None
) -> Tensor:
    """The mean loss over the group's scored tokens, from each rank's mean and its count of them, `loss_scale`.

    The gradient is made for DDP, which averages over all ranks: a rank's is weighted by the group's size times its
    share of the tokens. DDP's average is then the gradient of the returned loss, averaged over the groups. To weight
    all tokens of the job alike, pass `torch.distributed.group.WORLD` as the group. If you add up the group's
    gradients yourself, divide by its size.

    A rank with no scored tokens adds nothing, even if its mean is the NaN that `cross_entropy` gives for none.
    If you divide by the count yourself, use `count.clamp(min=1)`: the gradient of 0/0 is NaN whatever follows it.
    """
    group = group_of(sp_group)
    count = torch.as_tensor(loss_scale, device=mean_loss.device).detach().to(accumulation_dtype(mean_loss.dtype))
    fits = mean_loss.numel() == count.numel() == 1
    shapes = f"{tuple(mean_loss.shape)} and {tuple(count.shape)}"
    count = count.sum()
    own = mean_loss.sum().where(count > 0, 0.0) * count
    total, all_count = group.all_reduce(torch.stack([own.detach(), count])).wait()
    if not fits:  # Only now, so that no other rank is left waiting in the sum.
        raise ConfigError(f"mean_loss and loss_scale have shapes {shapes}. Give one mean and one count.")
    # The value is the total, and the gradient is that of this rank's term.
    return (total + (own - own.detach()) * group.size) / all_count.where(all_count > 0, 1.0)


def _gather(x: Tensor, dim: int, group: Group, grad_scale: GradScale, back: _Move) -> Tensor:
    (ranges,) = shards(group, [x], dim, "gather", back is _take, grad_scale)
    return _Pair.apply(_scaled(x, group, grad_scale), _join, back, group, axis(x, dim), ranges)


def _take(x: Tensor, group: Group, dim: int, ranges: Ranges) -> Tensor:
    part = x.narrow(dim, ranges[group.rank].start, len(ranges[group.rank]))
    return part.clone(memory_format=torch.contiguous_format)  # A view would keep the whole alive.


def _join(x: Tensor, group: Group, dim: int, ranges: Ranges) -> Tensor:
    return group.all_gather(x.movedim(dim, 0), ranges).wait().movedim(0, dim).contiguous()


def _sum_and_take(x: Tensor, group: Group, dim: int, ranges: Ranges) -> Tensor:
    return group.reduce_scatter(x.movedim(dim, 0), ranges).wait().movedim(0, dim)


class _Pair(torch.autograd.Function):
    """One move forward, and another backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: _Move, back: _Move, *arguments: Any) -> Tensor:
        ctx.way_back = back, there, *arguments
        out = there(x, *arguments)
        # Autograd forbids in-place work on a view that a function returns.
        return out.clone() if out.data_ptr() == x.data_ptr() else out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Pair.apply(grad, *ctx.way_back), None, None, None, None, None


def _scaled(x: Tensor, group: Group, grad_scale: GradScale) -> Tensor:
    if grad_scale not in (None, "up", "down"):
        raise ConfigError(f"grad_scale is {grad_scale!r}, but must be 'up', 'down' or None.")
    if grad_scale is None or not (x.requires_grad and torch.is_grad_enabled()):
        return x
    x = x.clone()  # A hook on a view would be lost if the view were changed in place.
    x.register_hook(lambda grad: grad * group.size if grad_scale == "up" else grad / group.size)
    return x
