"""Reads the frozen weights of a LoRA save from its base, the checkpoint that its run began from."""

import re
import warnings
from dataclasses import replace

from torch import Tensor

from megasp.checkpoint.adapter import Base, BaseWeight
from megasp.checkpoint.checkpoint import Checkpoint
from megasp.checkpoint.files import checksum
from megasp.checkpoint.streams import slabs
from megasp.errors import ConfigError, DamagedCheckpointError
from megasp.layout.boxes import Box, intersect, whole
from megasp.urls import Place

_HUB_DOWNLOAD = re.compile(r"/models--([^/]+)/snapshots/[^/]+$")


def base_weight(base: Checkpoint, name: str, shape: tuple[int, ...]) -> BaseWeight:
    """Read the weight `name` of `base`, and return its record."""
    return BaseWeight(shape=shape, checksums=[_checksum(base, name, slab) for slab in slabs(whole(shape))])


def base_at(folder: Place, weights: dict[str, BaseWeight]) -> Base:
    """Return the record of the base in `folder`, with its hub name if that folder is a download."""
    folder = folder.resolve()
    download = _HUB_DOWNLOAD.search(str(folder))
    return Base(folder=str(folder), hub_name=download[1].replace("--", "/") if download else None, weights=weights)


def with_base(save: Checkpoint, base: Checkpoint) -> Checkpoint:
    """Return the LoRA save `save` with all of its weights. Each slab of `base` is checked when it is first read."""
    assert save.adapter is not None
    assert save.adapter.base is not None
    weights, shapes = save.adapter.base.weights, base.shapes

    def changed(detail: str) -> ConfigError:
        return ConfigError(
            f"{base.folder} is not the base model that the adapter in {save.folder} was trained on: {detail}. Give "
            "that model's folder with --lora-base."
        )

    for name, weight in weights.items():
        if shapes.get(name) != weight.shape:
            raise changed(f"it has no {name} of shape {list(weight.shape)}")
    if save.model.prediction_layers < base.model.prediction_layers:
        warnings.warn(
            f"{save.folder} was saved without the layers for multi-token prediction that {base.folder} has. For a "
            "merged model with them, export it with --saver peft, and convert the base with that as --lora-load.",
            stacklevel=1,
        )
    unchecked = {
        name: dict(zip(slabs(whole(weight.shape)), weight.checksums, strict=False)) for name, weight in weights.items()
    }

    def read(name: str, box: Box) -> Tensor:
        if name not in weights:
            return save.sources["weight"](name, box)
        try:
            for slab in [slab for slab in unchecked[name] if intersect(slab, box)]:
                if _checksum(base, name, slab) != unchecked[name][slab]:
                    raise changed(f"{name} has other values")
                del unchecked[name][slab]
            return base.sources["weight"](name, box)
        except DamagedCheckpointError as error:  # The save itself is sound, so the run must not set it aside.
            raise changed(error.fault.rstrip(".")) from None

    adapter = save.adapter.model_copy(update={"base": base_at(base.folder, weights)})
    return replace(save, sources=save.sources | {"weight": read}, adapter=adapter)


def _checksum(base: Checkpoint, name: str, slab: Box) -> int:
    return checksum(base.sources["weight"](name, slab).float())
