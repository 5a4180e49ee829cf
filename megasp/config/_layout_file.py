"""The file that `--hetero-config` names."""

from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field, model_validator

from megasp.config._base import ConfigError, Section, did_you_mean, key_in, validate

ScheduleName = Literal["1f1b", "interleaved", "zero-bubble", "zbv"]
RecomputeKind = Literal["none", "selective", "full"]
ContextMode = Literal["ulysses", "ring"]


class _Keys(Section):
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


class StageSpec(_Keys):
    """One pipeline stage as the user wrote it. None leaves the choice to us."""

    tp: int = Field(default=1, gt=0, strict=True)
    cp: int = Field(default=1, gt=0, strict=True)
    dp: int | None = Field(default=None, gt=0, strict=True)
    layers: int | None = Field(default=None, ge=0, strict=True)
    chunks: list[Annotated[int, Field(ge=0, strict=True)]] | None = Field(default=None, min_length=1)
    sequence_parallel: bool | None = None
    cp_mode: ContextMode | None = None
    recompute: RecomputeKind | None = None
    fp8: bool | None = None


class LayoutFile(_Keys):
    version: Literal[1] = 1
    stages: list[StageSpec] = Field(min_length=1)
    pipeline_schedule: ScheduleName | None = None
    micro_batch_size: int | None = Field(default=None, gt=0, strict=True)


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would hide a forgotten dash before a stage."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


def read_layout_file(path: Path) -> LayoutFile:
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _Loader)
    except OSError as error:
        raise ConfigError(f"Cannot read the layout {path}: {error.strerror}. Check --hetero-config.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return validate(LayoutFile, {} if content is None else content, key_in(path))
