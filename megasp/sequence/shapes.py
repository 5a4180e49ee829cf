"""Agreeing on shapes before data moves, so that shards may be unequal and a mistake stops every rank alike."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from megasp.config.base import ConfigError
from megasp.layout.split import Ranges, ranges_of
from megasp.mpu.group import Group
from megasp.sequence.parallel_state import compare_notes

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Keep `function` out of compiled graphs, which cannot hold shapes that come from other ranks."""
    return cast(Function, torch._disable_dynamo(function))  # `torch.compiler.disable` would load the compiler now.


def axis(x: Tensor, dim: int, name: str = "dim") -> int:
    """`dim`, counted from the front."""
    if not isinstance(dim, Integral) or not -x.ndim <= dim < x.ndim:
        raise ConfigError(
            f"{name} is {dim!r}, but a tensor of shape {tuple(x.shape)} has axes {-x.ndim} to {x.ndim - 1}."
        )
    return int(dim) % x.ndim


def two_axes(x: Tensor, scatter_dim: int, gather_dim: int) -> tuple[int, int]:
    axes = axis(x, scatter_dim, "scatter_dim"), axis(x, gather_dim, "gather_dim")
    if axes[0] == axes[1]:
        raise ConfigError(f"scatter_dim and gather_dim are both axis {axes[0]}. An all-to-all needs two axes.")
    return axes


def shards(group: Group, tensors: Sequence[Tensor], dim: int, *others: object) -> list[Ranges]:
    """For each tensor, the ranks' ranges along `dim`. All else, `others` included, must agree between ranks."""
    kinds = [f"{x.dtype}{' with a gradient' * (x.requires_grad and torch.is_grad_enabled())}" for x in tensors]
    note: list[Any] = [", ".join(map(str, (dim, *others))), kinds, [list(x.shape) for x in tensors]]
    notes = [note] if group.size == 1 else compare_notes(group, note, tensors[0].device)
    for field, what in enumerate(("arguments", "types")):
        if any(theirs[field] != note[field] for theirs in notes):
            raise ConfigError(
                f"The ranks give different {what}: {[n[field] for n in notes]}. Make the same call on all."
            )
    found = []
    for index, x in enumerate(tensors):
        shapes = [tuple(theirs[2][index]) for theirs in notes]
        if len({len(shape) for shape in shapes}) > 1:
            raise ConfigError(f"The ranks' tensors have shapes {shapes}. Give all the same number of axes.")
        sharded = axis(x, dim, "The sharded axis")
        if len({shape[:sharded] + shape[sharded + 1 :] for shape in shapes}) > 1:
            raise ConfigError(
                f"The ranks' tensors have shapes {shapes}, which differ outside axis {sharded}. "
                "Name the axis that is sharded, and give a group's ranks the same samples."
            )
        found.append(ranges_of([shape[sharded] for shape in shapes]))
    return found
