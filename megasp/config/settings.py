"""Reads and sets a run's options by their flags' field names, whichever sections they are in."""

from collections.abc import Mapping
from typing import Any

from megasp.config.base import flag, validate
from megasp.config.options import Options


def is_given(options: Options, *names: str) -> bool:
    """Tell whether any of these fields has been set, even to its default."""
    return any(name in section.model_fields_set for _, section in options for name in names)


def with_values(options: Options, values: Mapping[str, Any]) -> Options:
    """Return `options` as they would be if flags had also given `values`."""
    sections = {}
    for key, section in options:
        if own := {name: value for name, value in values.items() if name in type(section).model_fields}:
            given = {name: getattr(section, name) for name in section.model_fields_set}
            sections[key] = validate(type(section), given | own)
    return options.model_copy(update=sections)


def spelled(name: str, value: Any) -> str:
    """Return the flag and the words that give the field `name` this value."""
    if value is False:
        return flag(f"no_{name}")
    words = [] if value is True else value if isinstance(value, list) else [value]
    return " ".join([flag(name), *map(str, words)])
