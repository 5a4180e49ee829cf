"""Recognising a checkpoint's format."""

from pathlib import Path

from megasp.checkpoint.checkpoint import Checkpoint
from megasp.checkpoint.hf import CONFIG, WEIGHT_FILES, open_hf
from megasp.checkpoint.implementations import with_implementation
from megasp.checkpoint.index import damaged
from megasp.checkpoint.megatron_import import is_megatron, open_megatron
from megasp.checkpoint.native import INDEX, TRACKER_FILE, latest_iteration, open_native, saves
from megasp.config.model import ModelImpl
from megasp.data.hub import local_folder
from megasp.data.tokenizers import HF_TOKENIZER_FILES
from megasp.errors import ConfigError


def holds_checkpoint(folder: Path) -> bool:
    is_save = any((folder / name).is_file() for name in (INDEX, CONFIG)) or is_megatron(folder)
    return is_save or latest_iteration(folder) is not None


def open_checkpoint(name: str, step: int | None = None, impl: ModelImpl = "auto") -> Checkpoint:
    """`name` is a folder of our saves or Megatron's, one such save, a Hugging Face folder or a hub name.

    Of several saves, it takes that of iteration `step`, or else the latest. With `impl` at auto, a save keeps the
    implementation that wrote it.
    """
    root = local_folder(name, [CONFIG, *WEIGHT_FILES, *HF_TOKENIZER_FILES])
    folder = (latest_iteration(root) or root) if step is None else _save_at(root, step)
    if (folder / INDEX).is_file():
        return with_implementation(open_native(folder), impl)
    has_config = (folder / CONFIG).is_file()  # People also keep one beside Megatron's files.
    if is_megatron(folder) and not (has_config and any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES)):
        return with_implementation(open_megatron(folder), impl)
    if has_config:
        return open_hf(folder, impl)
    if folder != root:
        raise damaged(folder, f"holds no checkpoint: it has no {INDEX}")
    raise ConfigError(f"{folder} holds no checkpoint: it has no {TRACKER_FILE}, {INDEX} or {CONFIG}. Check the path.")


def _save_at(root: Path, step: int) -> Path:
    known = saves(root)
    if step not in known:
        held = f"The last are {', '.join(map(str, list(known)[-10:]))}." if known else "It has no iter_ folder."
        raise ConfigError(f"--ckpt-step is {step}, but {root} holds no save of that iteration. {held}")
    return known[step]
