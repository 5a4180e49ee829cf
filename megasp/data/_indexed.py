"""Megatron's token files: `PREFIX.bin` holds the tokens, and `PREFIX.idx` says where each sequence lies."""

import os
import struct
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megasp.config._base import ConfigError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type code, sequences, documents + 1.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_AGAIN = "Copy it again, or preprocess the text again."


class IndexedDataset:
    def __init__(self, prefix: str, option: str = "--data-path") -> None:
        self.name = prefix
        index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
        for path in (index, data):
            if not path.is_file():
                raise ConfigError(f"{path} does not exist. {_better_prefix(Path(prefix), option)}")
        with index.open("rb") as file:
            magic, version, code, count, documents = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if (magic, version) != (_MAGIC, 1) or code not in _TYPES:
            raise ConfigError(f"{index} is not a Megatron index of tokens. Make one with `megasp preprocess`.")
        if index.stat().st_size < _HEADER.size + 12 * count + 8 * documents:
            raise ConfigError(f"{index} is cut short. {_AGAIN}")
        raw = np.asarray(np.memmap(index, mode="r"))[_HEADER.size :]
        self.lengths: NDArray[np.int32] = raw[: 4 * count].view("<i4")
        self._offsets = raw[4 * count : 12 * count].view("<i8")
        dtype = np.dtype(_TYPES[code])
        size = int(self._offsets[-1]) + int(self.lengths[-1]) * dtype.itemsize if count else 0
        if not size:
            raise ConfigError(f"{data} holds no tokens. Check the text that it was made from.")
        if data.stat().st_size < size:
            raise ConfigError(f"{data} has {data.stat().st_size} bytes, but its index needs {size}. {_AGAIN}")
        self.tokens = np.asarray(np.memmap(data, dtype, "r", shape=size // dtype.itemsize))

    def read(self, sequence: int, start: int, stop: int) -> NDArray[Any]:
        first = int(self._offsets[sequence]) // self.tokens.itemsize
        return self.tokens[first + start : first + stop]


def _better_prefix(given: Path, option: str) -> str:
    stem = given.stem if given.suffix in (".bin", ".idx", ".jsonl", ".json", ".txt") else given.name
    folder, stem = (given, "") if given.is_dir() else (given.parent, stem)
    near = sorted(path.with_suffix("") for path in folder.glob("*.idx") if path.name.startswith(stem))
    hint = f" Did you mean {near[0]}?" if near and near[0] != given else ""
    return f"{option} takes the prefix of the .bin and .idx that `megasp preprocess` writes.{hint}"


def token_type(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class IndexedWriter:
    """Writes one sequence for each document. The files get their names only in `finish`."""

    def __init__(self, prefix: Path, dtype: np.dtype[Any]) -> None:
        self.prefix, self._dtype = prefix, dtype
        self.lengths = array("i")
        self._drafts = {suffix: Path(f"{prefix}{suffix}.{os.getpid()}.tmp") for suffix in (".bin", ".idx")}
        self._file = self._drafts[".bin"].open("wb")

    def add(self, tokens: NDArray[Any], lengths: list[int]) -> None:
        """Append documents of `lengths`, whose tokens lie end to end."""
        self._file.write(tokens.astype(self._dtype, copy=False).tobytes())
        self.lengths.extend(lengths)

    def finish(self) -> None:
        self._file.close()
        lengths = np.asarray(self.lengths, "<i4")
        code = next(code for code, name in _TYPES.items() if self._dtype == name)
        with self._drafts[".idx"].open("wb") as file:
            file.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), len(lengths) + 1))
            file.write(lengths.tobytes())
            file.write(((lengths.cumsum(dtype="<i8") - lengths) * self._dtype.itemsize).tobytes())
            file.write(np.arange(len(lengths) + 1, dtype="<i8").tobytes())
        for suffix, draft in self._drafts.items():
            draft.replace(f"{self.prefix}{suffix}")

    def close(self) -> None:
        """Remove whatever was not finished."""
        for draft in self._drafts.values():
            draft.unlink(missing_ok=True)
        self._file.close()
