"""Limits the counts in a `config.json`, for which `transformers` would make a list entry or a module each."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megasp.config.architecture.experts import MOST_EXPERTS
from megasp.config.model import MOST_LAYERS
from megasp.errors import ConfigError

_LIMITS = {
    re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|^(\w*coder_)?layers$|(^|_)depths?$"): MOST_LAYERS,
    re.compile(r"(^|_)(n|num)_(\w+_)?experts$"): MOST_EXPERTS,
}


def check_counts(config: dict[str, Any], path: Path | str) -> None:
    """Refuse a config with more layers or experts than any model has, before `transformers` starts to list them."""
    for key, count in _integers(config):
        for pattern, limit in _LIMITS.items():
            if count > limit and pattern.search(key[-100:]):
                raise ConfigError(f"{path}: {key:.100} is {count}, but may be {limit} at most. Repair the file.")


def _integers(config: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Yield each integer with its key, from nested configs and lists too."""
    pending = list(config.items())
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += [(key, item) for item in value]
        elif isinstance(value, int):
            yield str(key), value
