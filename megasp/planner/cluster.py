"""The file that `--cluster` names, and the devices that it describes."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, model_validator

from megasp.config.base import ConfigError, did_you_mean, key_in, read_json, validate
from megasp.config.layout_file import DeviceKind, DeviceSpec
from megasp.config.yaml_files import MOST_RANKS, Amount, Count, Keys, Name, read_yaml
from megasp.layout.placement import matches
from megasp.planner.profiles import PRESETS, PROFILE_VERSION, DataSheet, Link, Links, Profile, Rates, Shape

_MOST_TYPES = 6
_PCIE_GB_PER_SECOND, _LINK_SHARE = 32, 0.7  # Collectives reach about this share of a link's rate.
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
        if bool(self.tflops) != bool(self.memory_gb_per_second) or (self.tflops and not self.memory_gb):
            raise ValueError("a data sheet of your own needs all of `tflops`, `memory_gb_per_second` and `memory_gb`.")
        if self.preset and self.preset.upper() not in PRESETS:
            hint = did_you_mean(self.preset.upper(), PRESETS, cutoff=0.5)
            raise ValueError(f"there is no preset {self.preset!r}.{hint} The presets are {', '.join(PRESETS)}.")
        return self


class _ClusterFile(Keys):
    version: Literal[1] = 1
    devices: dict[Name, _DeviceEntry] = Field(min_length=1, max_length=_MOST_TYPES)
    links: Links = Links()


class DeviceType(NamedTuple):
    kind: DeviceKind
    match: str | None
    number: int
    per_node: int
    memory_gb: float
    rates: Rates
    inside_node: Link
    between_nodes: Link
    fp8: bool = True
    measured: bool = False


Cluster = Mapping[str, DeviceType]


def read_cluster(path: Path, shape: Shape) -> Cluster:
    file = validate(_ClusterFile, read_yaml(path, "cluster", "--cluster"), key_in(path))
    if (total := sum(entry.count for entry in file.devices.values())) > MOST_RANKS:
        raise ConfigError(f"{path} has {total:,} devices, and the limit is {MOST_RANKS:,}. Lower the counts.")
    return {
        name: _device(f"{path}: devices.{name}", path, entry, file.links, shape) for name, entry in file.devices.items()
    }


def _device(place: str, path: Path, entry: _DeviceEntry, links: Links, shape: Shape) -> DeviceType:
    if entry.profile:
        profile = _read_profile(path.parent / Path(entry.profile).expanduser(), place, shape)
        kind, rates, memory, known = profile.kind, profile.rates, profile.memory_gb, profile.links
        sheet = next(
            (own for own in PRESETS.values() if matches(DeviceSpec(kind="cuda", match=own.match), kind, profile.name)),
            None,
        )
        match = profile.name if kind == "cuda" else None
    else:
        speed = entry.tflops or 0
        own = DataSheet(None, speed, speed, entry.memory_gb_per_second or 0, None, _PCIE_GB_PER_SECOND)
        sheet = PRESETS[entry.preset.upper()] if entry.preset else own
        kind, match, memory = "cuda" if entry.preset else entry.kind or "cuda", sheet.match, sheet.memory_gb or 0
        rates, known = sheet.rates(4 if shape.dtype == "float32" else 2), Links()
    if entry.kind not in (None, kind):
        raise ConfigError(f"{place}.kind is {entry.kind}, but its figures are a {kind} device's. Change one of them.")
    if sheet and not sheet.bf16 and shape.dtype == "bfloat16":
        raise ConfigError(f"{place} has no bf16. Plan and train with --fp16, or leave that type out.")
    wired = Link(gb_per_second=_LINK_SHARE * (sheet.link_gb_per_second if sheet else _PCIE_GB_PER_SECOND))
    sources = entry.links, links, known, _DEFAULT_LINKS[kind]
    inside, between = (next((link for s in sources if (link := getattr(s, key))), wired) for key in Links.model_fields)
    per_node = min(entry.per_node or 8, entry.count)
    fp8 = kind == "cuda" and (sheet is None or sheet.fp8)
    figures = entry.memory_gb or memory, rates, inside, between, fp8, bool(entry.profile)
    return DeviceType(kind, entry.match or match, entry.count, per_node, *figures)


def _read_profile(path: Path, place: str, shape: Shape) -> Profile:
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
