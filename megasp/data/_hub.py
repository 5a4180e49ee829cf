"""Folders that may be named by their place on the Hugging Face hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from megasp.config._base import ConfigError


def is_hub_name(name: str) -> bool:
    """`owner/model`, unless that could be a mistyped path: then the folder `owner` exists."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name.split("/")[0]).exists()


def local_folder(name: str, patterns: Sequence[str]) -> Path:
    """The folder `name`, or the files of that hub model that match `patterns`."""
    if Path(name).is_dir():
        return Path(name)
    if not is_hub_name(name):
        raise ConfigError(f"{name} is not a folder. Check the path.")
    from huggingface_hub import snapshot_download  # Slow to import, and most runs need no hub.

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except Exception as error:  # The hub's client raises its own errors and its HTTP library's.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise ConfigError(
            f"{name} is not a folder, and the Hugging Face hub did not give it ({reason}). "
            "Check the path or, for a hub model, its name, the network and HF_TOKEN."
        ) from None
