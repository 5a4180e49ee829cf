"""Recognising a checkpoint's format."""

from pathlib import Path

from megasp.checkpoint._checkpoint import Checkpoint
from megasp.checkpoint._hf import CONFIG, WEIGHT_FILES, open_hf
from megasp.checkpoint._megatron_import import is_megatron, open_megatron
from megasp.checkpoint._native import INDEX, POINTER, latest_iteration, open_native
from megasp.config._base import ConfigError
from megasp.data._hub import local_folder
from megasp.data._tokenizers import HF_TOKENIZER_FILES


def holds_checkpoint(folder: Path) -> bool:
    is_save = any((folder / name).is_file() for name in (INDEX, CONFIG)) or is_megatron(folder)
    return is_save or latest_iteration(folder) is not None


def open_checkpoint(name: str) -> Checkpoint:
    """`name` is a folder of our saves or Megatron's, one such save, a Hugging Face folder or a hub name."""
    root = local_folder(name, [CONFIG, *WEIGHT_FILES, *HF_TOKENIZER_FILES])
    folder = latest_iteration(root) or root
    if (folder / INDEX).is_file():
        return open_native(folder)
    has_config = (folder / CONFIG).is_file()  # People also keep one beside Megatron's files.
    if is_megatron(folder) and not (has_config and any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES)):
        return open_megatron(folder)
    if has_config:
        return open_hf(folder)
    raise ConfigError(f"{folder} holds no checkpoint: it has no {POINTER}, {INDEX} or {CONFIG}. Check the path.")
