"""The library's groups. Consecutive ranks share a sequence; for size 2 on four ranks:

    rank                0  1  2  3
    sequence rank       0  1  0  1
    data rank (group)   0  0  1  1

Until they are set up, every rank is a sequence group of its own.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from megasp.config._base import ConfigError
from megasp.mpu._context import launched_world_size, make_group, start_distributed
from megasp.mpu._group import Group


@dataclass
class _State:
    size: int | None = None
    world: dist.ProcessGroup | None = None  # The one that the groups belong to.
    sequence: Group = field(default_factory=Group)
    data: Group = field(default_factory=Group)
    host: Group = field(default_factory=Group)  # The sequence group's ranks on gloo.


_state = _State()


def _current() -> _State:
    global _state
    if _state.world not in (None, dist.group.WORLD):  # Its groups ended with `destroy_process_group`.
        _state = _State()
    return _state


def init_sequence_parallel(sequence_parallel_size: int = 1) -> None:
    """Make groups of this many consecutive ranks. Call it on every rank. A second call must give the same size.

    Under torchrun, this starts `torch.distributed` if that is not done: NCCL where there is a GPU, else gloo.
    """
    global _state
    size, world_size, state = sequence_parallel_size, launched_world_size(), _current()
    if state.size not in (None, size):
        raise ConfigError(
            f"Sequence parallelism is set up with size {state.size}, so it cannot have size {size}. "
            "Call destroy_sequence_parallel() first."
        )
    if state.size is not None:
        return
    if world_size > 1:
        device = start_distributed()
        sizes = Group(dist.group.WORLD).all_gather_json(repr(size), device)
        if len(set(sizes)) > 1:
            raise ConfigError(f"The ranks ask for sequence-parallel sizes {', '.join(sizes)}. Give all the same.")
    if not isinstance(size, int) or size < 1 or world_size % size:
        divisors = [n for n in range(1, world_size + 1) if world_size % n == 0]
        raise ConfigError(
            f"A sequence-parallel size of {size!r} does not divide the job's {world_size} ranks. "
            f"Use one of {divisors}, or launch more ranks with torchrun."
        )
    if world_size == 1:
        _state = _State(size)
        return
    runs = [range(first, first + size) for first in range(0, world_size, size)]
    sequence = make_group(runs, device)
    data = make_group((range(first, world_size, size) for first in range(size)), device)
    host = sequence if device.type == "cpu" else make_group(runs, torch.device("cpu"), backend="gloo")
    _state = _State(size, dist.group.WORLD, sequence, data, host)


def destroy_sequence_parallel() -> None:
    """Free the groups, so that `init_sequence_parallel` can be called with another size."""
    global _state
    state, _state = _current(), _State()
    for handle in dict.fromkeys(group.handle for group in (state.sequence, state.data, state.host) if group.handle):
        dist.destroy_process_group(handle)


def is_sequence_parallel_enabled() -> bool:
    """Whether several ranks share a sequence."""
    return get_sequence_parallel_world_size() > 1


def get_sequence_parallel_group() -> dist.ProcessGroup | None:
    """The ranks that share this rank's sequences. None in a job of one rank, and before the set-up."""
    return _current().sequence.handle


def get_sequence_parallel_world_size() -> int:
    return _current().sequence.size


def get_sequence_parallel_rank() -> int:
    return _current().sequence.rank


def get_data_parallel_group() -> dist.ProcessGroup | None:
    """One rank of each sequence group: those that hold the same part of different samples."""
    return _current().data.handle or dist.group.WORLD


def get_data_parallel_world_size() -> int:
    """How many sequence groups there are."""
    return Group(get_data_parallel_group()).size


def get_data_parallel_rank() -> int:
    """Which of the sequence groups is this rank's."""
    return Group(get_data_parallel_group()).rank


def group_of(sp_group: dist.ProcessGroup | None) -> Group:
    if sp_group is None:
        return _current().sequence
    if not isinstance(sp_group, dist.ProcessGroup):
        raise ConfigError(f"sp_group is {sp_group!r}, but must be a process group that includes this rank, or None.")
    return Group(sp_group)


def compare_notes(group: Group, note: Any, device: torch.device) -> list[Any]:
    """Every rank's `note`. In our own groups it goes through the host, so the host does not wait for a GPU."""
    state = _current()
    if group.handle is state.sequence.handle:
        return state.host.all_gather_json(note, torch.device("cpu"))
    return group.all_gather_json(note, device)
