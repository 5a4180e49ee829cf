"""Records which checkpoint a LoRA run's saves take their frozen weights from, and keeps that checkpoint in place."""

import warnings
from collections.abc import Set

from megasp.activity import advance
from megasp.checkpoint.adapter import Adapter, BaseWeight
from megasp.checkpoint.adapters.base_model import base_at, base_weight
from megasp.checkpoint.checkpoint import Checkpoint
from megasp.checkpoint.native.folder import INDEX, saves
from megasp.checkpoint.native.pins import is_pinned, pin
from megasp.comm.context import ParallelContext
from megasp.config.model import ModelConfig
from megasp.errors import ConfigError
from megasp.urls import Place, place


def check_base_is_kept(root: Place | None, start: Checkpoint) -> None:
    """Refuse a LoRA run whose saves in `root` would replace its base, or hide it."""
    base = _base_folder(start)
    if root and base and (root.resolve() == base or base in saves(root.resolve()).values()):
        raise ConfigError(
            f"--save {root} holds the base model, which LoRA saves need as it is. Give the model with "
            "--pretrained-checkpoint, and another folder with --save and --load."
        )


def adapter_to_save(
    adapter: Adapter, start: Checkpoint, model: ModelConfig, fixed: Set[str], root: Place, context: ParallelContext
) -> Adapter:
    """Return `adapter` with the record of its base. All ranks must call this: each reads some of a new base.

    `fixed` names the weights that the run never changes, and `root` is the folder of its saves.
    """
    ours, loaded, world = model.architecture_fields(), start.model.architecture_fields(), context.world
    changed = {name for name in ours if ours[name] != loaded.get(name)}.union(adapter.changed_fields)
    adapter = adapter.model_copy(update={"changed_fields": sorted(changed)})
    if (folder := _base_folder(start)) is None:
        return adapter
    if world.rank == 0:
        _pin_base(folder, root)
    if start.is_lora_save and adapter.base:  # This run may train what the one before left frozen.
        weights = {name: weight for name, weight in adapter.base.weights.items() if name in fixed}
        return adapter.model_copy(update={"base": adapter.base.model_copy(update={"weights": weights})})
    shapes, own = start.shapes, {}
    with context.control.agree():
        for name in sorted(fixed & (shapes.keys() - start.altered))[world.rank :: world.size]:
            own[name] = base_weight(start, name, shapes[name]).model_dump()
            advance()
    by_rank = world.all_gather_json(own, context.device)
    weights = {name: BaseWeight(**weight) for theirs in by_rank for name, weight in theirs.items()}
    return adapter.model_copy(update={"base": base_at(folder, weights)})


def _base_folder(start: Checkpoint) -> Place | None:
    """Return the base of a LoRA run that loads `start`. A run that began from random weights has none."""
    if not start.is_lora_save:
        return start.folder.resolve()
    return place(start.adapter.base.folder) if start.adapter and start.adapter.base else None


def _pin_base(base: Place, root: Place) -> None:
    """Pin a base that its own run could prune. A folder that this user cannot write is its owner's to keep."""
    is_numbered = any(path == base for iteration, path in saves(base.parent).items() if iteration)
    try:
        if is_numbered and (base / INDEX).is_file():
            pin(base, root)
    except OSError as error:
        if not is_pinned(base):
            warnings.warn(
                f"The base model {base} takes no pin ({error}), so its own run may prune it. Unless that run has "
                "ended, copy it: --lora-base takes any copy.",
                stacklevel=1,
            )
