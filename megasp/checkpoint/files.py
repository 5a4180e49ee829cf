"""Reading and writing safetensors files, and putting files safely on disk."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megasp.errors import ConfigError


class TensorFiles:
    """The safetensors files of a folder. None stays open, since a mapped file keeps what was read in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open(self, name: str) -> Any:
        """The `safe_open` context of the file `name`."""
        try:
            return safe_open(self._folder / name, "pt")
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"Cannot read {self._folder / name} ({error}). Copy it again.") from None

    def read(self, name: str, key: str, slices: tuple[slice, ...]) -> Tensor:
        """The part `slices` of the tensor `key` in the file `name`."""
        with self._tensor(name, key) as tensor:
            return tensor[slices]

    def checksum(self, name: str, key: str, rows: slice) -> int:
        """The CRC-32 of some rows of the tensor `key` in the file `name`."""
        with self._tensor(name, key) as tensor:
            return checksum(tensor[rows])

    @contextmanager
    def _tensor(self, name: str, key: str) -> Iterator[Any]:
        try:
            with self.open(name) as file:
                yield file.get_slice(key)
        except SafetensorError as error:
            raise ConfigError(f"{self._folder / name} is damaged ({error}). Copy it again.") from None


def checksum(tensor: Tensor) -> int:
    """The CRC-32 of a CPU tensor's bytes."""
    return zlib.crc32(tensor.contiguous().view(torch.uint8).numpy().data)


def in_shards(tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Group named `tensors` into shards of up to `shard_bytes`, in host memory. A larger tensor is a shard alone.

    One dict is reused: it is emptied when the next shard is asked for.
    """
    shard: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            yield shard
            shard.clear()
            size = 0
        is_view = tensor.untyped_storage().nbytes() != tensor.nbytes  # safetensors refuses shared memory.
        shard[key] = tensor.detach().to("cpu", copy=is_view).contiguous()
        size += tensor.nbytes
    if shard:
        yield shard


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write a safetensors file, and flush it to disk."""
    path.touch()
    mode = path.stat().st_mode  # safetensors makes its files private, whatever the umask.
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise ConfigError(f"Cannot write {path} ({error}). Check the disk's free space.") from None
    path.chmod(mode)
    sync(path)


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file, with any missing parent folders, and flush it to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    sync(path)


def sync(path: Path) -> None:
    """`fsync` a file, or a folder, which makes new and renamed entries durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
