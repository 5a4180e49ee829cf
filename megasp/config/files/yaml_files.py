"""Reads the YAML files that users write, and defines the types of their values."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, Field, model_validator

from megasp.config.base import Section, did_you_mean
from megasp.errors import ConfigError
from megasp.urls import Place, Url

MOST_RANKS = 2**20
MAX_STAGES = 4096
_MAX_BYTES = 2**20
_MAX_DEPTH = 32
_MAX_VALUES = 2**18  # With aliases expanded, which can make a small file huge.

Count = Annotated[int, Field(gt=0, le=MOST_RANKS, strict=True)]
# A positive number. Text is accepted, since YAML reads 1e3 as text. A boolean such as `yes` is not.
Amount = Annotated[float, Field(gt=0), BeforeValidator(lambda v: str(v) if isinstance(v, bool) else v)]
# A device type's name, which YAML reads as a number if it is one, as in 4090.
Name = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) is int else v), Field(min_length=1)]


class Keys(Section):
    """A mapping in a YAML file. An unknown key is refused, with a suggestion and the list of known ones."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        known = ", ".join(cls.model_fields)
        if not isinstance(values, dict):
            raise ValueError(f"expected `key: value` pairs, but found {values!r:.80}. The keys are {known}.")
        for key in values:
            if key not in cls.model_fields:
                hint = did_you_mean(str(key).lower(), cls.model_fields)
                raise ValueError(f"unknown key {key!r}.{hint} The keys are {known}.")
        return values


def _walk(node: yaml.Node, depth: int = 1) -> Iterator[tuple[yaml.Node, int]]:
    """Yield `node` and all nodes under it with their depths, as if its aliases were written out."""
    yield node, depth
    if isinstance(node, yaml.CollectionNode):
        for child in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
            yield from _walk(child, depth + 1)


def _check_nodes(root: yaml.Node) -> None:
    """Refuse a document that would load, but huge, or with one of two equal keys dropped.

    Equal keys usually mean a forgotten dash before a stage. ruamel.yaml misses those that stand beside a `<<` key.
    """
    for count, (node, depth) in enumerate(_walk(root)):
        if depth > _MAX_DEPTH:
            raise RecursionError
        if count == _MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it holds more than {_MAX_VALUES:,} values")
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)


def _repair(content: bytes) -> str:
    """Advise on a file that does not parse. Pasted text often has white space that looks right, but is not YAML's."""
    for number, line in enumerate(content.splitlines(), start=1):
        if line.startswith(b"```"):
            return f"Line {number} is a Markdown code fence. Remove it."
        for character, name in (("\u00a0", "a no-break space"), ("\t", "a tab")):
            if character.encode() in line.partition(b"#")[0]:
                return f"Line {number} has {name}. Use plain spaces."
    return "Repair it."


def read_yaml(path: Path, what: str, option: str) -> Any:
    """Read a YAML file. An empty one gives {}. Errors call it the `what`, and name the flag `option`."""
    return read_yaml_nodes(path, what, option)[1]


def read_yaml_nodes(path: Place, what: str, option: str) -> tuple[yaml.Node | None, Any]:
    """Return a YAML file's tree, which has each value's line and its text as written, and what `read_yaml` does."""
    try:
        if isinstance(path, Url):
            content = bytes(path.read_range(0, _MAX_BYTES + 1))
        else:
            with path.open("rb") as file:
                content = file.read(_MAX_BYTES + 1)
        if len(content) <= _MAX_BYTES:
            if root := yaml.compose(content, yaml.SafeLoader):
                _check_nodes(root)
            return root, yaml.safe_load(content) or {}
    except OSError as error:
        raise ConfigError(f"Cannot read the {what} {path}: {error.strerror or error}. Check {option}.") from None
    except RecursionError:
        raise ConfigError(f"{path} nests more than {_MAX_DEPTH} levels deep, the limit. Check {option}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line} is not valid YAML: {error.problem}. {_repair(content)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {str(error).splitlines()[0]}. Save it as UTF-8 text.") from None
    except (LookupError, AttributeError):  # From PyYAML's constructors.
        raise ConfigError(f"{path} has a value that does not fit its !! tag. Remove the tag.") from None
    raise ConfigError(f"The {what} {path} is larger than 1 MiB, which is the limit. Check {option}.")
