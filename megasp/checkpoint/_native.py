"""Our format: safetensors files of boxes, and a JSON index of them. `docs/checkpoints.md` describes it."""

import math
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from megasp.checkpoint._checkpoint import Checkpoint, Progress
from megasp.checkpoint._files import TensorFiles, in_shards, sync, write_bytes, write_tensors
from megasp.config._base import ConfigError, Section, key_in, read_json, validate
from megasp.config._data import TokenizerType
from megasp.config._model import ModelConfig
from megasp.data._tokenizers import Tokenizer, saved_tokenizer
from megasp.layout._boxes import Box, Piece, intersect, numel, shape_of, within
from megasp.layout._weights import model_weights
from megasp.mpu._group import Group

VERSION = 1
INDEX = "index.json"
POINTER = "latest_checkpointed_iteration.txt"
_KINDS = ("weight", "exp_avg", "exp_avg_sq")
_SHARD_BYTES = 2**29


class _File(Section):
    kind: str
    bytes: int
    pieces: list[tuple[str, list[tuple[int, int]]]]  # A weight's name, and a [start, stop) for each axis.


class _TokenizerEntry(Section):
    type: TokenizerType
    vocab_size: int


class _Index(Section):
    format: Literal["megasp"]
    version: int
    model: ModelConfig
    progress: Progress | None
    tokenizer: _TokenizerEntry | None
    files: dict[Annotated[str, Field(pattern=r"^[\w-]+\.safetensors$")], _File]


def _key(piece: Piece) -> str:
    return f"{piece.name}[{','.join(f'{axis.start}:{axis.stop}' for axis in piece.box)}]"


def _iteration_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def latest_iteration(root: Path) -> Path | None:
    """The folder that the pointer names. With no pointer, the newest: a save gets its name only when whole."""
    pointer = root / POINTER
    if not pointer.is_file():
        saves = [path for path in root.glob("iter_*") if path.name[5:].isdecimal()]
        return max(saves, key=lambda path: int(path.name[5:]), default=None)
    text = pointer.read_text("utf-8-sig", errors="replace").strip()
    folder = _iteration_folder(root, int(text)) if text.isdecimal() else root / "release"
    if not folder.is_dir():
        raise ConfigError(
            f"{pointer} says {text!r:.40}, but there is no such save. Write an iter_ folder's number in it."
        )
    return folder


def save(
    root: Path,
    model: ModelConfig,
    tokenizer: Tokenizer | None,
    progress: Progress | None,
    state: Mapping[str, Iterable[tuple[Piece, Tensor]]],
    world: Group,
    device: torch.device,
) -> Path:
    """Write the pieces that each rank owns. The folder and the pointer appear once all are on disk."""
    iteration = progress.iteration if progress else 0
    folder = _iteration_folder(root, iteration)
    draft = folder.with_suffix(".tmp")
    if world.rank == 0:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
    world.barrier(device)
    if not draft.is_dir():
        raise ConfigError(f"Rank {world.rank} cannot see rank 0's {draft}. Put --save on a disk that all nodes share.")
    mine: dict[str, object] = {}
    for kind, tensors in state.items():
        mine |= _write_kind(draft, kind, tensors, world.rank)
    files = {name: entry for theirs in world.all_gather_json(mine, device) for name, entry in theirs.items()}
    if world.rank == 0:
        entry = _TokenizerEntry(type=tokenizer.kind, vocab_size=tokenizer.vocab_size) if tokenizer else None
        index = _Index(format="megasp", version=VERSION, model=model, progress=progress, tokenizer=entry, files=files)
        for name, content in tokenizer.files.items() if tokenizer else ():
            write_bytes(draft / "tokenizer" / name, content)
        write_bytes(draft / INDEX, index.model_dump_json().encode())
        sync(draft)
        shutil.rmtree(folder, ignore_errors=True)  # Only a save that lies beyond the pointer.
        draft.rename(folder)
        write_bytes(root / f"{POINTER}.tmp", str(iteration).encode())
        (root / f"{POINTER}.tmp").replace(root / POINTER)
        sync(root)
    world.barrier(device)
    return folder


def _write_kind(folder: Path, kind: str, tensors: Iterable[tuple[Piece, Tensor]], rank: int) -> dict[str, object]:
    pieces: dict[str, Piece] = {}

    def keyed(piece: Piece, tensor: Tensor) -> tuple[str, Tensor]:
        pieces[_key(piece)] = piece
        return _key(piece), tensor

    files: dict[str, object] = {}
    for number, shard in enumerate(in_shards((keyed(*pair) for pair in tensors), _SHARD_BYTES)):
        path = folder / f"{kind}-{rank:05d}-{number:03d}.safetensors"
        write_tensors(path, shard)
        boxes = [(pieces[key].name, [(axis.start, axis.stop) for axis in pieces[key].box]) for key in shard]
        files[path.name] = _File(kind=kind, bytes=path.stat().st_size, pieces=boxes).model_dump()
    return files


def open_native(folder: Path) -> Checkpoint:
    """Check that the index covers the model and that its files are there. Tensors are read on demand."""
    content = read_json(folder / INDEX)
    if isinstance(content.get("version"), int) and content["version"] > VERSION:
        raise ConfigError(
            f"{folder} has format version {content['version']}, but this megasp reads up to {VERSION}. Upgrade megasp."
        )
    index = validate(_Index, content, key_in(folder / INDEX))
    stored: dict[tuple[str, str], list[tuple[str, Box]]] = defaultdict(list)
    for name, file in index.files.items():
        size = (folder / name).stat().st_size if (folder / name).is_file() else None
        if size != file.bytes:
            fault = "is missing" if size is None else f"has {size} bytes, but was saved with {file.bytes}"
            raise ConfigError(f"{folder / name} {fault}. Copy it again, or load an earlier iter_ folder.")
        for weight, edges in file.pieces:
            stored[file.kind, weight].append((name, tuple(range(*pair) for pair in edges)))
    kinds = _KINDS if index.progress else _KINDS[:1]
    for weight, spec in model_weights(index.model).items():
        for kind in kinds:
            if sum(numel(box) for _, box in stored[kind, weight]) != math.prod(spec.shape):
                raise ConfigError(
                    f"{folder / INDEX} does not list the {kind} of {weight} with shape {spec.shape}. "
                    "Restore the index, or load an earlier iter_ folder."
                )
    files = TensorFiles(folder)

    def read(kind: str, name: str, box: Box) -> Tensor:
        out = None
        for file, held in stored[kind, name]:
            if common := intersect(box, held):
                part = files.read(file, _key(Piece(name, held)), within(common, held))
                out = part.new_empty(shape_of(box)) if out is None else out
                out[within(common, box)] = part
        assert out is not None
        return out

    entry = index.tokenizer
    tokenizer = saved_tokenizer(entry.type, folder / "tokenizer", entry.vocab_size) if entry else None
    return Checkpoint(folder, index.model, {kind: partial(read, kind) for kind in kinds}, tokenizer, index.progress)
