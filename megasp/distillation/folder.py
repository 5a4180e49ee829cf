"""Reads and writes a folder of a teacher's logits. `docs/reference/distillation.md` specifies the format.

The folder knows samples only by their numbers, so nothing in it depends on a layout or a batch size. Each file holds
consecutive samples and appears whole or not at all, so the files' names are the whole record of a pass's progress.
"""

import re
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from safetensors.torch import save
from torch import Tensor

from megasp.checkpoint.files import TensorFiles
from megasp.checkpoint.native.lock import check_lock, lock_save_folder
from megasp.config.base import Section, key_in, read_json, validate
from megasp.config.distillation import MOST_TOP_K, LogitsType
from megasp.data.dataset import Sample, TopLogprobs
from megasp.distillation.provenance import DataRecord, TeacherRecord, Vocabulary
from megasp.errors import ConfigError
from megasp.files import write_file
from megasp.urls import Place

HEADER = "logits.json"
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_VERSION = 1
_FILE = re.compile(r"samples-(\d{12})-(\d{12})\.safetensors")
_TENSORS = {"index", "counts", "ids", "logprobs"}
_INDICES_KEPT = 4096  # Later epochs read the files in a random order.


class Encoding(Section):
    """Says which of a token's entries are stored, and in which type. Each field is that of a --logits-save flag."""

    top_k: int = Field(gt=0, le=MOST_TOP_K)
    top_p: float | None
    top_p_min_k: int
    dtype: LogitsType


class Header(Section):
    """Records what a folder's logits are, and what they are of."""

    version: Literal[1] = 1
    encoding: Encoding
    vocabulary: Vocabulary
    teacher: TeacherRecord
    data: DataRecord

    @property
    def id_bytes(self) -> int:
        """Count the bytes of a stored id."""
        return 2 if self.vocabulary.size <= 2**16 else 3

    @property
    def token_bytes(self) -> int:
        """Count the bytes of a scored token that keeps all its entries."""
        return 2 + self.encoding.top_k * (self.id_bytes + DTYPES[self.encoding.dtype].itemsize)


class Record(NamedTuple):
    """One sample's entries, as they are stored."""

    sample_checksum: int
    counts: Tensor  # [scored tokens], in int16.
    ids: Tensor  # [entries, `Header.id_bytes`], least significant byte first.
    logprobs: Tensor  # [entries]

    def checksum(self) -> int:
        """Return the CRC-32 of the three tensors."""
        checksum = 0
        for tensor in (self.counts, self.ids, self.logprobs):
            checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
        return checksum


def sample_checksum(sample: Sample) -> int:
    """Return the CRC-32 of all that a teacher's entries depend on: the ids, the labels and the documents' starts.

    A sample that scores no token has no entries, and its checksum is 0.
    """
    if not (sample.labels >= 0).any():
        return 0
    parts = np.concatenate([sample.input_ids, sample.labels, np.array(sample.document_starts, np.int64)])
    return zlib.crc32(parts.astype("<i8").data)


def encode(header: Header, checksum: int, ids: Tensor, logprobs: Tensor) -> Record:
    """Make a sample's record from its `sample_checksum` and its entries, which are [scored tokens, k], best first."""
    encoding = header.encoding
    kept = torch.ones_like(ids, dtype=torch.bool)
    if encoding.top_p and encoding.top_p < 1:
        kept[:, 1:] = logprobs[:, :-1].double().exp().cumsum(-1) < encoding.top_p
        kept[:, : encoding.top_p_min_k] = True
    id_bytes = ids[kept].numpy().astype("<u4").view(np.uint8).reshape(-1, 4)[:, : header.id_bytes]
    return Record(
        checksum,
        kept.sum(-1, dtype=torch.int16),
        torch.from_numpy(id_bytes.copy()),
        logprobs[kept].to(DTYPES[encoding.dtype]),
    )


def read_header(path: Place) -> Header | None:
    """Return the header of the folder `path`, or None if it has none."""
    if not (path / HEADER).is_file():
        return None
    content = read_json(path / HEADER)
    if isinstance(version := content.get("version"), int) and version > _VERSION:
        raise ConfigError(f"{path} has logits of format version {version}. Upgrade megasp to read them.")
    return validate(Header, content, key_in(str(path / HEADER)))


@contextmanager
def writing(path: Place, header: Header) -> Iterator[None]:
    """Begin the folder `path` or go on in it, and keep other passes out of it during the body."""
    with lock_save_folder(path, "--logits-save-dir"):
        for unfinished in path.glob("*.tmp") if isinstance(path, Path) else ():
            unfinished.unlink()
        if not LogitsFolder(path, header).files:
            write_file(path / HEADER, header.model_dump_json(indent=2).encode() + b"\n")
        elif read_header(path) != header:
            raise ConfigError(f"Another pass has written to {path} while this one was starting. Repeat the command.")
        yield


def write_records(path: Place, first: int, records: Sequence[Record]) -> None:
    """Add to the folder `path` one file, of the samples from `first` on."""
    stops = np.cumsum([(len(record.counts), len(record.ids)) for record in records], axis=0)
    checksums = np.array([(record.sample_checksum, record.checksum()) for record in records])
    tensors = {name: torch.cat([getattr(record, name) for record in records]) for name in ("counts", "ids", "logprobs")}
    tensors["index"] = torch.from_numpy(np.hstack([stops, checksums]))
    check_lock(path)
    write_file(path / _file_name(range(first, first + len(records))), save(tensors))


def _file_name(samples: range) -> str:
    return f"samples-{samples.start:012d}-{samples.stop:012d}.safetensors"


class LogitsFolder:
    """Reads the samples that a folder held when this object was made."""

    def __init__(self, path: Place, header: Header) -> None:
        self.path, self.header = path, header
        names = [_FILE.fullmatch(entry.name) for entry in path.iterdir()] if path.is_dir() else []
        self.files: list[range] = []
        # Files overlap if copies of a folder were merged. They agree, so those that add no sample are passed over.
        for first, stop in sorted((int(name[1]), int(name[2])) for name in names if name):
            if stop > (self.files[-1].stop if self.files else first):
                self.files.append(range(first, stop))
        self._tensors = TensorFiles(path)
        self._index = lru_cache(_INDICES_KEPT)(self._read_index)

    def missing(self, wanted: range) -> list[range]:
        """List the runs of the samples `wanted` that no file holds."""
        stops = [wanted.start, *(max(samples.stop, wanted.start) for samples in self.files)]
        starts = [*(min(samples.start, wanted.stop) for samples in self.files), wanted.stop]
        return [gap for gap in map(range, stops, starts) if gap]

    def checksums(self, samples: range) -> Iterator[tuple[int, int]]:
        """Yield the number and the `sample_checksum` of each sample in one of `files`."""
        return zip(samples, self._index(samples)[1:, 2].tolist(), strict=True)

    def read(self, number: int, sample: Sample, vocab_size: int) -> TopLogprobs:
        """Return the entries of the sample `number`, which must be `sample`, for a student with `vocab_size` ids.

        A teacher's embedding may have more rows of padding than its student's. Their entries join the bucket.
        """
        at = bisect_right(self.files, number, key=lambda samples: samples.start) - 1
        if at < 0 or number not in (samples := self.files[at]):
            raise ConfigError(f"{self.path} lacks the logits of sample {number:,}. Run the teacher's pass further.")
        name, row = _file_name(samples), number - samples.start
        before, (tokens, entries, of_sample, of_record) = self._index(samples)[row : row + 2].tolist()
        if of_sample != sample_checksum(sample):
            raise ConfigError(
                f"The logits of sample {number:,} in {self.path} are of other tokens than this run reads. Give the "
                "data that the teacher had, or run its pass again into a new folder."
            )
        counts = self._tensors.read(name, "counts", (slice(before[0], tokens),))
        ids, logprobs = (self._tensors.read(name, key, (slice(before[1], entries),)) for key in ("ids", "logprobs"))
        if Record(of_sample, counts, ids, logprobs).checksum() != of_record:
            raise self._damaged(name)

        whole_ids = np.zeros((len(ids), 4), np.uint8)
        whole_ids[:, : ids.shape[1]] = ids.numpy()
        kept = np.arange(self.header.encoding.top_k) < counts.numpy()[:, None]
        top = TopLogprobs(np.full(kept.shape, -1, np.int32), np.zeros(kept.shape, np.float32))
        top.ids[kept], top.logprobs[kept] = whole_ids.view("<i4")[:, 0], logprobs.float().numpy()
        top.ids[top.ids >= vocab_size] = -1
        return top

    def _read_index(self, samples: range) -> NDArray[Any]:
        """Return a file's index below a row of zeros, so that each sample starts where the row before it stops."""
        name = _file_name(samples)
        try:
            tensors = self._tensors.header(name)
        except ConfigError as error:
            raise self._damaged(name) from error
        if set(tensors) != _TENSORS or tensors["index"].shape != (len(samples), 4):
            raise self._damaged(name)
        return np.pad(self._tensors.read(name, "index", (slice(0, len(samples)),)).numpy(), ((1, 0), (0, 0)))

    def _damaged(self, name: str) -> ConfigError:
        return ConfigError(
            f"{self.path / name} is damaged or cannot be read. Copy it again, or remove it and repeat the teacher's "
            "command, which writes only what is missing."
        )
