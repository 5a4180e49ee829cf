"""The layout that the user asks for: by our file, by FlagScale's file or flags, or by the uniform size flags."""

from dataclasses import dataclass

from megasp.config._base import ConfigError, flag, key_in, validate
from megasp.config._flagscale import HeteroBlock, HeteroConfig, hetero_block
from megasp.config._layout_file import LayoutFile, StageSpec
from megasp.config._parallel import ParallelConfig
from megasp.config._yaml import read_yaml

_SIZE_FLAGS = {"tensor_model_parallel_size": "tp", "context_parallel_size": "cp", "ds_sequence_parallel_size": "cp"}


@dataclass(frozen=True)
class Request:
    file: LayoutFile
    current_type: str | None = None  # This node's.
    through_host: bool = False  # Stages exchange through host memory, even between GPUs.


def requested_layout(config: ParallelConfig) -> Request:
    source, block = config.hetero_config or "--hetero-process-meshes", HeteroConfig()
    file = meshes = config.meshes_layout()
    if path := config.hetero_config:
        content = read_yaml(path, "layout", "--hetero-config")
        if (values := hetero_block(content)) is None:
            file = validate(LayoutFile, content, key_in(path))
        else:
            block = validate(HeteroBlock, values, lambda place: key_in(path)(("hetero", *place)))
            file = meshes = block.meshes_layout()
            if file is None:
                raise ConfigError(f"{path}: the hetero block has no hetero_process_meshes. Add them.")
    if file is None:
        cp = config.context_parallel_size or config.ds_sequence_parallel_size
        stage = StageSpec(tp=config.tensor_model_parallel_size or 1, cp=cp or 1)
        file = LayoutFile(stages=[stage] * (config.pipeline_model_parallel_size or 1))
    for name, key in _SIZE_FLAGS.items():
        size, sizes = getattr(config, name), [getattr(stage, key) for stage in file.stages]
        if size and set(sizes[:1] if meshes else sizes) != {size}:  # FlagScale's flags describe its first mesh.
            raise ConfigError(
                f"{flag(name)} {size} contradicts {source}, whose stages have {key} {sizes}. Drop the flag."
            )
    if config.ds_sequence_parallel_size and any(stage.cp_mode == "ring" for stage in file.stages):
        raise ConfigError(
            f"--ds-sequence-parallel-size means Ulysses, but {source} has `cp_mode: ring`. Drop the flag."
        )
    if (pp := config.pipeline_model_parallel_size) not in (None, len(file.stages)):
        raise ConfigError(
            f"--pipeline-model-parallel-size {pp} contradicts {source}, which lists {len(file.stages)} stages. "
            "Drop the flag."
        )
    return Request(
        file,
        config.hetero_current_device_type or block.hetero_current_device_type,
        config.hetero_use_cpu_communication or block.hetero_use_cpu_communication,
    )
