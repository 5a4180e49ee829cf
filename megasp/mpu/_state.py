"""Megatron-style set-up and getters for library users. The engine hands its groups down instead."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from megasp.config._base import ConfigError, validate
from megasp.config._parallel import ParallelConfig
from megasp.layout._request import requested_layout
from megasp.layout._resolve import resolve_ranks
from megasp.mpu._context import launched_world_size, make_group, start_distributed
from megasp.mpu._group import Group


class _Axis(NamedTuple):
    group: dist.ProcessGroup
    rank: int
    size: int


_axes: dict[str, _Axis] = {}


def initialize_model_parallel(
    tensor_model_parallel_size: int | None = None,
    pipeline_model_parallel_size: int | None = None,
    *,
    context_parallel_size: int | None = None,
    sequence_parallel: bool = False,
    hetero_config: str | os.PathLike[str] | None = None,
) -> None:
    """Make the groups, from uniform sizes (1 by default) or from a layout file. Call it on every rank.

    Spare ranks become data replicas. If `torch.distributed` is not set up yet, this does it, with NCCL
    where there is a GPU and gloo elsewhere.
    """
    if _axes:
        raise ConfigError("Model parallelism is already set up. Call destroy_model_parallel() first.")
    options = {
        "tensor_model_parallel_size": tensor_model_parallel_size,
        "pipeline_model_parallel_size": pipeline_model_parallel_size,
        "context_parallel_size": context_parallel_size,
        "sequence_parallel": sequence_parallel,
        "hetero_config": hetero_config and Path(hetero_config),
    }
    config = validate(ParallelConfig, options, lambda place: str(place[0]))
    layout = resolve_ranks(requested_layout(config).file.stages, launched_world_size(), config)
    device = start_distributed()  # The getters promise real groups, even without torchrun.
    stage = layout.place(dist.get_rank()).stage
    sequences = (g for s in layout.stages for g in (s.groups("cp", "tp") if s.sequence_parallel else s.groups("cp")))
    partitions: dict[str, Iterable[Sequence[int]]] = {
        "tensor": layout.groups("tp"),
        "context": layout.groups("cp"),
        "data": layout.groups("dp"),
        "data and context": layout.groups("cp", "dp"),
        "pipeline": layout.pipeline_groups(),
        "sequence": sequences,
    }
    Group(dist.group.WORLD).barrier(device)  # `reshard` may then use it with only some of its ranks.
    for name, partition in partitions.items():
        group = make_group(partition, device)
        assert group.handle is not None
        _axes[name] = _Axis(group.handle, group.rank, group.size)
    _axes["pipeline"] = _axes["pipeline"]._replace(rank=stage.index, size=len(layout.stages))


def model_parallel_is_initialized() -> bool:
    return bool(_axes)


def destroy_model_parallel() -> None:
    """Free the groups, so that `initialize_model_parallel` can be called again."""
    for group in dict.fromkeys(axis.group for axis in _axes.values()) if dist.is_initialized() else ():
        dist.destroy_process_group(group)
    _axes.clear()


def tensor_group(group: dist.ProcessGroup | Group | None) -> Group:
    """The group that a layer was given, or else the tensor group."""
    if isinstance(group, Group):
        return group
    return Group(get_tensor_model_parallel_group() if group is None else group)


def _axis(name: str) -> _Axis:
    if not _axes:
        raise ConfigError(f"There is no {name} group yet. Call megasp.mpu.initialize_model_parallel() first.")
    return _axes[name]


def _data(with_context_parallel: bool) -> _Axis:
    return _axis("data and context" if with_context_parallel else "data")


def get_tensor_model_parallel_group() -> dist.ProcessGroup:
    """The ranks that share each layer's weights."""
    return _axis("tensor").group


def get_tensor_model_parallel_rank() -> int:
    return _axis("tensor").rank


def get_tensor_model_parallel_world_size() -> int:
    return _axis("tensor").size


def get_pipeline_model_parallel_group() -> dist.ProcessGroup:
    """One rank of each stage, and more than one of stages that are larger than the smallest."""
    return _axis("pipeline").group


def get_pipeline_model_parallel_rank() -> int:
    """This rank's stage."""
    return _axis("pipeline").rank


def get_pipeline_model_parallel_world_size() -> int:
    """The number of stages."""
    return _axis("pipeline").size


def get_data_parallel_group(with_context_parallel: bool = False) -> dist.ProcessGroup:
    """The ranks that read different samples. With the context ranks, all that hold the same weights."""
    return _data(with_context_parallel).group


def get_data_parallel_rank(with_context_parallel: bool = False) -> int:
    return _data(with_context_parallel).rank


def get_data_parallel_world_size(with_context_parallel: bool = False) -> int:
    return _data(with_context_parallel).size


def get_sequence_parallel_group() -> dist.ProcessGroup:
    """The ranks that share one sample's tokens between layers."""
    return _axis("sequence").group


def get_sequence_parallel_rank() -> int:
    return _axis("sequence").rank


def get_sequence_parallel_world_size() -> int:
    return _axis("sequence").size


def get_context_parallel_group() -> dist.ProcessGroup:
    """The ranks that share one sample's tokens inside attention."""
    return _axis("context").group


def get_context_parallel_rank() -> int:
    return _axis("context").rank


def get_context_parallel_world_size() -> int:
    return _axis("context").size
