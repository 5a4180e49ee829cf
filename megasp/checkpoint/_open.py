"""Recognising a checkpoint's format."""

from pathlib import Path

from megasp.checkpoint._checkpoint import Checkpoint
from megasp.checkpoint._hf import CONFIG, WEIGHT_FILES, open_hf
from megasp.checkpoint._native import INDEX, POINTER, latest_iteration, open_native
from megasp.config._base import ConfigError
from megasp.data._hub import local_folder
from megasp.data._tokenizers import HF_TOKENIZER_FILES


def holds_checkpoint(folder: Path) -> bool:
    return latest_iteration(folder) is not None or any((folder / name).is_file() for name in (INDEX, CONFIG))


def open_checkpoint(name: str) -> Checkpoint:
    """`name` is a folder of saves, one save, a Hugging Face folder or a hub name."""
    root = local_folder(name, [CONFIG, *WEIGHT_FILES, *HF_TOKENIZER_FILES])
    folder = latest_iteration(root) or root
    if (folder / INDEX).is_file():
        return open_native(folder)
    if (folder / CONFIG).is_file():
        return open_hf(folder)
    if any(folder.glob("mp_rank_*")) or any(folder.glob("*.distcp")):
        raise ConfigError(
            f"{folder} is a Megatron checkpoint, which megasp does not read. Export it to Hugging Face first."
        )
    raise ConfigError(f"{folder} holds no checkpoint: it has no {POINTER}, {INDEX} or {CONFIG}. Check the path.")
