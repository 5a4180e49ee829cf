"""FlagScale's `--hetero-*` options, which are flags and also the `hetero` block of its YAML files."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from megasp.config._base import Section, flag
from megasp.config._layout_file import LayoutFile, StageSpec
from megasp.config._yaml import MOST_RANKS, Keys, Name

_Sizes = list[Annotated[int, Field(gt=0, le=MOST_RANKS)]]
_Counts = list[Annotated[int, Field(ge=0)]]
_MOST_STAGES = 4096


class HeteroConfig(Section):
    enable_hetero: bool = Field(default=False, description="FlagScale's switch for the flags that follow")
    hetero_process_meshes: _Sizes = Field(default=[], description="tp, cp, ep, dp and pp of each mesh")
    hetero_pipeline_layer_split: _Counts = Field(default=[], description="layers of each stage")
    hetero_device_types: list[Name] = Field(default=[], description="the device type of each mesh")
    hetero_current_device_type: Name | None = Field(
        default=None, description="this node's device type (default: found by the device's name)"
    )
    hetero_use_cpu_communication: bool = Field(
        default=False, description="stages exchange through host memory and gloo, as unlike kinds of device always do"
    )
    hetero_mode: Literal["pp"] | None = Field(default=None, description="the first form of --enable-hetero")
    process_meshes: _Sizes = Field(default=[], description="the first form of the meshes: tp, dp and pp of each")
    hetero_pipeline_stages: _Counts = Field(
        default=[], description="the first form of the split: for each type, a count of stages, then their layers"
    )
    use_partial_reduce_for_shared_embedding: bool = Field(default=False, description="always so")

    @model_validator(mode="after")
    def _check_hetero(self) -> "HeteroConfig":
        self.meshes_layout()
        return self

    def meshes_layout(self) -> LayoutFile | None:
        """The stages that the meshes stand for, if there are any."""
        meshes, layers = self._meshes(), self.hetero_pipeline_layer_split
        switched = self.enable_hetero or self.hetero_mode
        if not meshes:
            for name in ("hetero_pipeline_layer_split", "hetero_pipeline_stages", "hetero_device_types"):
                if getattr(self, name):
                    raise ValueError(f"{flag(name)} goes with --hetero-process-meshes. Add that, or drop it.")
            return None
        if not switched:
            raise ValueError("There are meshes, but --enable-hetero is off. Turn it on, or drop them.")
        types: list[str | None] = list(self.hetero_device_types) or [None] * len(meshes)
        if (count := sum(mesh[3] for mesh in meshes)) > _MOST_STAGES:
            raise ValueError(f"The meshes make {count:,} stages, and the limit is {_MOST_STAGES:,}. Lower their pp.")
        by_stage = [name for name, mesh in zip(types, meshes, strict=False) for _ in range(mesh[3])]
        if self.hetero_pipeline_stages:
            groups = list(_counted(self.hetero_pipeline_stages))
            layers = [size for group in groups for size in group]
            if len(self.hetero_device_types) == len(groups):
                by_stage = [name for name, group in zip(types, groups, strict=True) for _ in group]
        elif len(types) != len(meshes):
            raise ValueError(f"--hetero-device-types lists {len(types)} for {len(meshes)} meshes. Give one for each.")
        if len(by_stage) != count or len(layers) not in (0, count):
            raise ValueError(
                f"The meshes make {count} stages, but there are {len(layers)} counts of layers and device types for "
                f"{len(by_stage)}. Give one count for each stage, and one type for each mesh."
            )
        shapes = [mesh[:3] for mesh in meshes for _ in range(mesh[3])]
        stages = [
            StageSpec(device=[name] if name else None, tp=tp, cp=cp, dp=dp, layers=layers[index] if layers else None)
            for index, (name, (tp, cp, dp)) in enumerate(zip(by_stage, shapes, strict=True))
        ]
        return LayoutFile(stages=stages)

    def _meshes(self) -> list[tuple[int, int, int, int]]:
        """tp, cp, dp and pp."""
        if self.hetero_process_meshes and self.process_meshes:
            raise ValueError("--hetero-process-meshes and --process-meshes exclude each other. Keep one.")
        sizes = self.hetero_process_meshes or self.process_meshes
        name, axes = (
            ("process_meshes", "tp dp pp") if self.process_meshes else ("hetero_process_meshes", "tp cp ep dp pp")
        )
        width = len(axes.split())
        if len(sizes) % width:
            raise ValueError(f"{flag(name)} has {len(sizes)} numbers. Give {width} for each mesh: {axes}.")
        meshes = [dict(zip(axes.split(), sizes[first:], strict=False)) for first in range(0, len(sizes), width)]
        if any(mesh.get("ep", 1) > 1 for mesh in meshes):
            raise ValueError(f"{flag(name)} asks for expert parallelism, which megasp lacks. Set each ep to 1.")
        return [(mesh["tp"], mesh.get("cp", 1), mesh["dp"], mesh["pp"]) for mesh in meshes]


class HeteroBlock(Keys, HeteroConfig):
    standalone_embedding_stage: Literal[False] = False  # Ours is `layers: 0`.


def _counted(numbers: list[int]) -> Iterator[list[int]]:
    while numbers:
        count, *numbers = numbers
        if not 0 < count <= len(numbers):
            raise ValueError("--hetero-pipeline-stages should give a count of stages, then that many counts of layers.")
        yield numbers[:count]
        numbers = numbers[count:]


def hetero_block(content: Any) -> Any:
    """The `hetero` block of one of FlagScale's files, at whatever depth it sits."""
    if not isinstance(content, dict) or "stages" in content:
        return None
    return content.get("hetero") or next(filter(None, map(hetero_block, content.values())), None)
