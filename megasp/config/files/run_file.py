"""Reads a run file, whose keys are the flags of `megasp train`. docs/reference/run-files.md describes it.

A value is kept as the text that the user wrote, and its flag then reads it as it would on the command line. YAML's own
types would make `1e-5` a string, `010` the number 8, and `0:16` a number in base 60.
"""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import yaml

from megasp.config.base import key_in, validate
from megasp.config.files.layout_file import LayoutFile
from megasp.config.files.yaml_files import read_yaml_nodes
from megasp.errors import ConfigError
from megasp.urls import Place

SUFFIXES = (".yaml", ".yml", ".json")
VERSION = 1
_LAYOUT_KEYS = ("stages", "devices", "predicted")
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class Bare(str):
    """Text that stood without quotes, so that a word such as `false` was meant as YAML means it."""


class Entry(NamedTuple):
    """One key and its value, which is text, a list, a mapping, or None for a flag that is not given."""

    key: str
    value: Any
    place: str  # For messages, as in "run.yaml, line 3".

    @property
    def flag(self) -> str:
        return "--" + self.key.lstrip("-").replace("_", "-")


class RunFile(NamedTuple):
    """The flags of a run file or of a `Trainer`'s dict, and the layout that stands among them."""

    entries: list[Entry]
    layout: LayoutFile | None = None


def read_run_file(path: Place) -> RunFile:
    """Read the run file `path`. Its keys are not yet checked against the flags."""
    root, content = read_yaml_nodes(path, "run file", "its path")
    if not isinstance(root, yaml.MappingNode):
        found = "holds no `key: value` lines" if root else "is empty"
        raise ConfigError(f"{path} {found}. Write one flag on each line, as in `lr: 1e-5`.")
    entries = []
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if key.tag == _MERGE or not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"{place} does not start with a flag's name. Write it as in `lr: 1e-5`.")
        is_typed = key.value in _LAYOUT_KEYS or isinstance(node, yaml.MappingNode)
        entries.append(Entry(key.value, content[key.value] if is_typed else _text(node, key.value, place), place))
    return _run_file(entries, str(path))


def run_file_of(values: Mapping[str, Any]) -> RunFile:
    """Take the keys of a run file from a Python mapping."""
    place = "The Trainer's flags"
    entries = [
        Entry(str(key), value if key in _LAYOUT_KEYS else _python_text(value), place) for key, value in values.items()
    ]
    return _run_file(entries, place)


def _run_file(entries: list[Entry], source: str) -> RunFile:
    by_flag: dict[str, Entry] = {}
    for entry in entries:
        if (first := by_flag.setdefault(entry.flag, entry)) is not entry:
            raise ConfigError(f"{entry.place}: {entry.key} repeats {first.key}. Keep one.")
    if (version := by_flag.pop("--version", None)) and version.value != str(VERSION):
        raise ConfigError(f"{version.place}: this megasp reads run files of version {VERSION}. Upgrade it.")
    flags = [entry for entry in by_flag.values() if entry.key not in _LAYOUT_KEYS]
    layout = {entry.key: entry.value for entry in entries if entry.key in _LAYOUT_KEYS and entry.value is not None}
    if "devices" in layout and not isinstance(layout["devices"], dict):
        raise ConfigError(
            f"{by_flag['--devices'].place}: `devices` describes the types of device that `stages` names. For a number "
            "of GPUs, give nproc_per_node."
        )
    return RunFile(flags, validate(LayoutFile, layout, key_in(source)) if layout else None)


def _text(node: yaml.Node, key: str, place: str) -> Any:
    """Return a scalar's text, or a list of such texts."""
    if isinstance(node, yaml.SequenceNode):
        return [_text(item, key, place) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {}  # No flag takes a mapping inside a list, so its content does not matter.
    assert isinstance(node, yaml.ScalarNode)
    if node.style:
        return node.value.strip("\n")
    if not node.value:  # A forgotten `save:` must not pass for a run that is not to be saved.
        raise ConfigError(f"{place}: {key} has no value. Give one, or remove the line.")
    return None if node.tag == _NULL else Bare(node.value)


def _python_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_python_text(item) for item in value]
    if value is None or isinstance(value, Mapping):
        return value
    if isinstance(value, bool):
        return Bare(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
