"""Finds the folder of a model that is given as a local path, a URL or a name on the Hugging Face hub."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from megasp.config.base import read_json
from megasp.data.node_cache import local_copy
from megasp.errors import ConfigError
from megasp.urls import Place, Url, place

SINGLE_FILE, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"


def is_hub_name(name: str) -> bool:
    """Tell whether `name` has the form `owner/model`. If a folder `owner` exists, it is taken for a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name.split("/")[0]).exists()


def hub_advice(name: str) -> str:
    """Return a sentence for missing data whose `name` may be that of a data set on the hub, and else ""."""
    if "/" not in name or "." in name or not is_hub_name(name):
        return ""
    return f" For a data set on the hub, name its files, as in 'hf://datasets/{name}/data/train-*.parquet'."


def local_folder(name: str, patterns: Sequence[str]) -> Path:
    """Return the folder `name`, or else a download from a store or the hub of the files that match `patterns`.

    If the patterns include the shard index, the weights are downloaded too, whatever their files are called.
    """
    if not (place(name).is_dir() or is_hub_name(name)):
        raise ConfigError(f"{name} is not a folder. Check the path.")
    if isinstance(source := place(name), Path) and source.is_dir():
        return source
    folder = _download(name, patterns)
    if SHARD_INDEX in patterns and (folder / "config.json").is_file():
        for _ in range(2):  # The config may name an index, which names the shards.
            if missing := [glob.escape(file) for file in weight_files(folder) if not (folder / file).is_file()]:
                _download(name, missing, revision=folder.name)  # The hub names the folder after the commit.
    return folder


def weight_files(folder: Place) -> list[str]:
    """Return the files from which `transformers` takes a model's weights. They need not exist."""
    entry = read_json(folder / "config.json").get("transformers_weights")
    if entry is None:
        is_sharded = (folder / SHARD_INDEX).is_file() and not (folder / SINGLE_FILE).is_file()
        entry = SHARD_INDEX if is_sharded else SINGLE_FILE
    entry = _checked_file_name(entry, folder / "config.json")
    if not (entry.endswith(".json") and (folder / entry).is_file()):
        return [entry]
    shards = read_json(folder / entry).get("weight_map")
    if not isinstance(shards, dict):
        raise ConfigError(f"{folder / entry} has no weight_map of tensors and their files. Fetch it again.")
    return sorted({_checked_file_name(shard, folder / entry) for shard in shards.values()})


def _checked_file_name(name: Any, source: Place) -> str:
    """Return `name`, which the file `source` gives, if it is a path inside the model's folder."""
    if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise ConfigError(f"{source} names {name!r:.80}, which is no file inside the model's folder. Repair it.")
    return name


def _download(name: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    if isinstance(url := place(name), Url):
        return local_copy(url, patterns)
    from huggingface_hub import snapshot_download  # Slow to import, and most runs need no hub.

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's client raises its own errors and its HTTP library's.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise ConfigError(
            f"{name} is not a folder, and the Hugging Face hub did not give it ({reason}). "
            "Check the path or, for a hub model, its name, the network and HF_TOKEN."
        ) from None
