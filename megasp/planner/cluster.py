"""The file that `--cluster` names, and the devices that it describes."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from megasp.config.base import did_you_mean, key_in, read_json, validate
from megasp.config.layout_file import DeviceKind, DeviceSpec
from megasp.config.yaml_files import MOST_RANKS, Amount, Count, Keys, Name, read_yaml
from megasp.errors import ConfigError
from megasp.layout.placement import matches
from megasp.planner.profiles import PRESETS, PROFILE_VERSION, DataSheet, Link, Links, ModelShape, Profile, Rates

_MAX_TYPES = 6
_PCIE_GB_PER_SECOND = 32
_LINK_EFFICIENCY = 0.7  # Collectives reach about this share of a link's rate.
_DEFAULT_LINKS = {
    "cuda": Links(between_nodes=Link(gb_per_second=20, latency_us=20)),
    "cpu": Links(
        inside_node=Link(gb_per_second=1, latency_us=200), between_nodes=Link(gb_per_second=1, latency_us=200)
    ),
}


class _DeviceEntry(Keys):
    kind: DeviceKind | None = None
    match: Name | None = None
    count: Count
    per_node: Count | None = None
    memory_gb: Amount | None = None
    profile: Name | None = None
    preset: Name | None = None
    tflops: Amount | None = None
    memory_gb_per_second: Amount | None = None
    links: Links = Links()

    @model_validator(mode="after")
    def _check(self) -> "_DeviceEntry":
        if sum(map(bool, (self.profile, self.preset, self.tflops))) != 1:
            raise ValueError("give exactly one of `profile`, `preset` and `tflops`, so that its speed is known.")
        missing = [key for key in ("tflops", "memory_gb_per_second", "memory_gb") if not getattr(self, key)]
        if missing and (self.tflops or self.memory_gb_per_second):
            raise ValueError(
                f"`{missing[0]}` is missing: a data sheet of your own needs all of `tflops`, `memory_gb_per_second` "
                "and `memory_gb`."
            )
        if self.preset and self.preset.upper() not in PRESETS:
            hint = did_you_mean(self.preset.upper(), PRESETS, cutoff=0.5)
            raise ValueError(f"there is no preset {self.preset!r}.{hint} The presets are {', '.join(PRESETS)}.")
        return self


class _ClusterFile(Keys):
    version: Literal[1] = 1
    devices: dict[Name, _DeviceEntry] = Field(min_length=1, max_length=_MAX_TYPES)
    links: Links = Links()


@dataclass(frozen=True)
class DeviceType:
    """One type of device in the cluster: how many there are, how fast they are, and how they are linked."""

    kind: DeviceKind
    match: str | None  # Words of the device's name, by which a process recognises it.
    count: int
    per_node: int
    memory_gb: float
    rates: Rates
    inside_node: Link
    between_nodes: Link
    fp8: bool = True
    measured: bool = False  # The rates come from a profile, not from a data sheet.


Cluster = Mapping[str, DeviceType]


def read_cluster(path: Path, shape: ModelShape) -> Cluster:
    """Read the cluster file. `shape` is the model's, against which profiles and dtypes are checked."""
    file = validate(_ClusterFile, read_yaml(path, "cluster", "--cluster"), key_in(path))
    if (total := sum(entry.count for entry in file.devices.values())) > MOST_RANKS:
        raise ConfigError(f"{path} has {total:,} devices, and the limit is {MOST_RANKS:,}. Lower the counts.")
    return {
        name: _device(f"{path}: devices.{name}", path, entry, file.links, shape) for name, entry in file.devices.items()
    }


def _device(place: str, path: Path, entry: _DeviceEntry, links: Links, shape: ModelShape) -> DeviceType:
    """`place` names the entry in errors, and `links` are the file's defaults."""
    if entry.profile:
        profile = _read_profile(path.parent / Path(entry.profile).expanduser(), place, shape)
        kind = profile.kind
        sheet = _preset_of(profile)
        match = profile.name if kind == "cuda" else None
        rates = profile.rates
        memory_gb = profile.memory_gb
        measured_links = profile.links
    else:
        if entry.preset:
            kind = "cuda"
            sheet = PRESETS[entry.preset.upper()]
        else:
            kind = entry.kind or "cuda"
            tflops = entry.tflops or 0
            sheet = DataSheet(None, tflops, tflops, entry.memory_gb_per_second or 0, None, _PCIE_GB_PER_SECOND)
        match = sheet.match
        rates = sheet.rates(4 if shape.dtype == "float32" else 2)
        memory_gb = sheet.memory_gb or 0
        measured_links = Links()
    if entry.kind not in (None, kind):
        raise ConfigError(f"{place}.kind is {entry.kind}, but its figures are a {kind} device's. Change one of them.")
    if sheet and not sheet.bf16 and shape.dtype == "bfloat16":
        raise ConfigError(f"{place} has no bf16. Plan and train with --fp16, or leave that type out.")
    sheet_link = Link(gb_per_second=_LINK_EFFICIENCY * (sheet.link_gb_per_second if sheet else _PCIE_GB_PER_SECOND))
    sources = entry.links, links, measured_links, _DEFAULT_LINKS[kind]  # The first that gives a link wins.
    return DeviceType(
        kind=kind,
        match=entry.match or match,
        count=entry.count,
        per_node=min(entry.per_node or 8, entry.count),
        memory_gb=entry.memory_gb or memory_gb,
        rates=rates,
        inside_node=next((source.inside_node for source in sources if source.inside_node), sheet_link),
        between_nodes=next((source.between_nodes for source in sources if source.between_nodes), sheet_link),
        fp8=kind == "cuda" and (sheet is None or sheet.fp8),
        measured=bool(entry.profile),
    )


def _preset_of(profile: Profile) -> DataSheet | None:
    """The data sheet of the profiled device, if it is a known GPU."""
    for sheet in PRESETS.values():
        if matches(DeviceSpec(kind="cuda", match=sheet.match), profile.kind, profile.name):
            return sheet
    return None


def _read_profile(path: Path, place: str, shape: ModelShape) -> Profile:
    if not path.is_file():
        raise ConfigError(f"{place}.profile names {path}, which is not a file. Make it with `megasp profile`.")
    content = read_json(path)
    if content.get("format") != "megasp-profile":
        raise ConfigError(f"{path} is not a device profile. Make one with `megasp profile`.")
    if content.get("version") != PROFILE_VERSION:
        raise ConfigError(f"{path} has version {content.get('version')!r}, but this megasp reads 1. Profile again.")
    profile = validate(Profile, content, key_in(path))
    if profile.shape.dtype != shape.dtype:
        raise ConfigError(f"{path} was measured in {profile.shape.dtype}, not {shape.dtype}. Profile with these flags.")
    if profile.shape != shape:
        warnings.warn(f"{path} was measured on another model or length, so predictions are rougher.", stacklevel=1)
    return profile
