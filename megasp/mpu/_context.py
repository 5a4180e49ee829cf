"""A rank's device and groups."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from megasp.config._base import ConfigError
from megasp.layout._stages import Layout, Place
from megasp.mpu._group import Group


@dataclass(frozen=True)
class ParallelContext:
    layout: Layout
    device: torch.device
    world: Group  # Also carries the transfers between stages.
    tensor: Group
    data: Group

    @property
    def place(self) -> Place:
        return self.layout.place(self.world.rank)


def launched_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def choose_device(kind: str | None) -> torch.device:
    if kind == "cpu" or (kind is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if not gpus:
        raise ConfigError("--device is cuda, but PyTorch sees no GPU here. Use --device cpu.")
    if ranks > gpus:
        raise ConfigError(
            f"This node runs {ranks} ranks on {gpus} GPUs, and NCCL needs a GPU for each. "
            "Lower --nproc-per-node, or use --device cpu."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def connect(layout: Layout, device: torch.device, timeout: timedelta | None = None) -> ParallelContext:
    """Join the other ranks, unless that is done already, and make the layout's groups."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        if layout.world_size == 1:
            return ParallelContext(layout, device, Group(), Group(), Group())
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    world = Group(dist.group.WORLD)
    world.barrier(device)
    tensor = make_group((g for stage in layout.stages for g in stage.tensor_groups()), device, timeout)
    data = make_group((g for stage in layout.stages for g in stage.data_groups()), device, timeout)
    return ParallelContext(layout, device, world, tensor, data)


def make_group(partition: Iterable[Sequence[int]], device: torch.device, timeout: timedelta | None = None) -> Group:
    """Make every group of `partition`, as all ranks must, and return this rank's."""
    handle, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in partition], timeout=timeout)
    group = Group(handle)
    group.barrier(device)  # On NCCL, a group's first operation must include all of its ranks.
    return group
