"""Which process becomes which rank, so that each stage gets its type of device whatever order the nodes join in."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from megasp.config.base import ConfigError, did_you_mean
from megasp.config.layout_file import DeviceKind, DeviceSpec
from megasp.layout.stages import Layout


class Process(NamedTuple):
    node: int
    host: str
    kind: DeviceKind
    name: str  # Of its device.
    type: str | None

    @property
    def machine(self) -> tuple[int, str]:
        """Launchers other than torchrun give no node numbers, and torchrun may put several nodes on one host."""
        return self.node, self.host


def recognise(devices: Mapping[str, DeviceSpec], label: str | None, names: Mapping[DeviceKind, str]) -> str | None:
    """A process's device type. `names` has the devices that it could use, the preferred one first."""
    if label:
        if devices and label not in devices:
            raise ConfigError(
                f"--hetero-current-device-type is {label}, but the layout's types are {', '.join(devices)}."
                f"{did_you_mean(label, devices)}"
            )
        return label
    for kind, name in names.items():
        fits = {key: len(spec.match or "") for key, spec in devices.items() if matches(spec, kind, name)}
        best = [key for key, length in fits.items() if length == max(fits.values())]  # A100 wins over A10.
        if len(best) > 1:
            raise ConfigError(
                f"This node's {name} could be {' or '.join(best)}. Tell them apart with `match`, or give each node "
                "--hetero-current-device-type."
            )
        if best:
            return best[0]
    return None


def matches(spec: DeviceSpec, kind: DeviceKind, name: str) -> bool:
    return spec.kind in (None, kind) and all(word in name.lower() for word in (spec.match or "").lower().split())


def place_ranks(layout: Layout, processes: Sequence[Process]) -> list[int]:
    """The process of each rank. Tensor groups stay inside a node where they can, then context groups, then stages."""
    wanted = [stage.device_of(rank).type for stage in layout.stages for rank in stage.ranks]
    if Counter(name for name in wanted if name) - Counter(process.type or "" for process in processes):
        raise ConfigError(_misfit(wanted, processes))
    levels = [layout.groups("tp"), layout.groups("cp", "tp"), layout.groups("dp", "cp", "tp")]

    def split_groups(placed: list[int]) -> list[int]:
        ranks = [processes[index] for index in placed]
        return [sum(len(machines_of(group, ranks)) - 1 for group in level) for level in levels]

    packed = (_pack(groups, wanted, processes) for groups in levels)
    if any(wanted):
        return min(packed, key=split_groups)
    # The launcher's order stands unless another keeps more tensor groups whole. Among different devices it always
    # does, since it is then what gives a stage its device.
    launched = list(range(len(processes)))
    if not split_groups(launched)[0] or len({(process.name, process.type) for process in processes}) > 1:
        return launched
    best = min(packed, key=split_groups)
    return _with_first_at_home(best, processes) if split_groups(best)[0] < split_groups(launched)[0] else launched


def machines_of(group: Sequence[int], ranks: Sequence[Process]) -> set[tuple[int, str]]:
    return {ranks[rank].machine for rank in group}


def _with_first_at_home(placed: list[int], processes: Sequence[Process]) -> list[int]:
    """Rank 0 writes the log. Swap two nodes of one size, so that it stays on the first."""
    home, away = (
        [index for index, process in enumerate(processes) if process.machine == processes[first].machine]
        for first in (0, placed[0])
    )
    swapped = dict(zip(home + away, away + home, strict=True)) if len(home) == len(away) else {}
    return [swapped.get(index, index) for index in placed]


def _pack(groups: Sequence[Sequence[int]], wanted: Sequence[str | None], processes: Sequence[Process]) -> list[int]:
    """Larger groups choose first, and each takes the fullest node that holds it, or else the emptiest."""
    free: dict[tuple[str | None, tuple[int, str]], list[int]] = defaultdict(list)
    for index, process in enumerate(processes):
        free[process.type, process.machine].append(index)
    runs = [list(run) for group in groups for _, run in groupby(group, wanted.__getitem__)]
    placed = [0] * len(wanted)
    for run in sorted(runs, key=lambda run: (wanted[run[0]] is None, -len(run))):
        while run:
            nodes = [left for (name, _), left in free.items() if left and wanted[run[0]] in (None, name)]
            roomy = [left for left in nodes if len(left) >= len(run)]
            node = min(roomy, key=len) if roomy else max(nodes, key=len)
            while run and node:
                placed[run.pop(0)] = node.pop(0)
    return placed


def _misfit(wanted: Sequence[str | None], processes: Sequence[Process]) -> str:
    asked = ", ".join(f"{count} x {name or 'any type'}" for name, count in Counter(wanted).items())
    counts = Counter((process.type, process.name) for process in processes)
    found = ", ".join(f"{count} x {type or 'no known type'} ({name})" for (type, name), count in counts.items())
    return (
        f"The layout wants {asked}, but the job has {found}. Change the stages, the nodes' "
        "--nproc-per-node, or how they are recognised: `match`, or --hetero-current-device-type."
    )
