"""Finding the arguments and the tensors in Megatron's `torch` and `torch_dist` folders."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property, partial
from itertools import count, product, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from megasp.checkpoint.megatron_tensors import (
    LAYER_KEY,
    RANK_FILE,
    Fused,
    rank_folder,
    renumbered,
    respelled,
    stacked_shape,
)
from megasp.checkpoint.pickles import items_of, read_pickle
from megasp.checkpoint.torch_files import Archive, StoredTensor, reading
from megasp.config.base import ConfigError, read_json
from megasp.layout.boxes import Box, within

METADATA = ".metadata"


class TensorShard(NamedTuple):
    """A box of one of their whole tensors."""

    box: Box
    read: Callable[[Box], Tensor]  # Of any part, by its place in the whole tensor.


def _inside(part: Box, box: Box, first_row: int = 0) -> Box:
    rows, *others = (range(axis.start, axis.stop) for axis in within(part, box))
    return (range(first_row + rows.start, first_row + rows.stop), *others)


class RankFiles:
    """The `torch` format: a file for each tensor rank of each stage, in which each model chunk counts layers from 0."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._open = folder, cache(Archive)
        self.path = min(folder.glob("mp_rank_*")) / RANK_FILE
        self.common = self._open(self.path).content

    def _size(self, axis: str) -> int:
        return self.common["args"].state.get(f"{axis}_model_parallel_size", 1)

    @cached_property
    def _tensors(self) -> dict[str, dict[int, StoredTensor]]:
        """By key and tensor rank."""
        tensors: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
        names = list(takewhile(self.common.__contains__, (f"model{number}" for number in count()))) or ["model"]
        stages = self._size("pipeline")
        for rank in range(self._size("tensor")):
            files = [self._open(self._folder / rank_folder(rank, stage, stages) / RANK_FILE) for stage in range(stages)]
            first_layer = 0
            # Interleaved stages take the layers in turns: every stage's first chunk, then every second one.
            for name, file in product(names, files):
                with reading(file.path):
                    if file.content.get("iteration") != self.common.get("iteration"):
                        raise ConfigError(f"{file.path} and {self.path} are of different iterations. Copy one save.")
                    state = items_of(file.content[name])
                    if "language_model" in state:
                        raise ConfigError(
                            f"{file.path} holds a model from before megatron-core, which megasp does not read. "
                            "Convert it with Megatron's tools/checkpoint/convert.py --loader legacy --saver core."
                        )
                    for key, record in state.items():
                        if "_extra_state" not in key:
                            whole_key = respelled(renumbered(key, first_layer), local=False)
                            tensors[whole_key][rank] = file.tensor(record, key)
                    first_layer += len({found[1] for found in map(LAYER_KEY.fullmatch, state) if found})
        return dict(tensors)

    def keys(self) -> set[str]:
        return set(self._tensors)

    def rows(self, key: str) -> int:
        return sum(tensor.shape[0] for tensor in self._tensors[key].values())

    def chunks(self, key: str, fused: Fused) -> list[TensorShard] | None:
        """None unless the tensor is stored in the shape of `fused`."""
        chunks, tp = [], self._size("tensor")
        for rank in range(tp if fused.weights[0].cut else 1):
            tensor, boxes, row = self._tensors.get(key, {}).get(rank), fused.held_by(rank, tp), 0
            if not tensor or tensor.shape != stacked_shape(boxes):
                return None
            for box in boxes:
                chunks.append(TensorShard(box, partial(self._read, tensor, box, row)))
                row += len(box[0])
        return chunks

    @staticmethod
    def _read(tensor: StoredTensor, box: Box, first_row: int, part: Box) -> Tensor:
        return tensor.read(_inside(part, box, first_row))


class _Entry(NamedTuple):
    """A box of a `torch_dist` tensor, and the bytes of a file in which `torch.save` wrote it."""

    box: Box
    path: Path
    span: range


class DistFiles:
    """The `torch_dist` format: an index of the boxes of whole tensors, in which the layers are stacked on an axis."""

    def __init__(self, folder: Path) -> None:
        marker = folder / "metadata.json"
        if (backend := read_json(marker).get("sharded_backend") if marker.is_file() else None) != "torch_dist":
            kind = backend or f"torch_dcp or fsdp_dtensor, or has lost its {marker.name}"
            raise ConfigError(f"{folder} is in the format {kind}. megasp reads --ckpt-format torch and torch_dist.")
        self.path, self._locate = folder / METADATA, cache(self._find)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._entries: dict[str, list[_Entry]] = defaultdict(list)
        with reading(self.path):
            index = read_pickle(self.path.read_bytes()).state
            places = {_address(key.state): _place(folder, at.state) for key, at in index["storage_data"].items()}
            for key, tensor in index["state_dict_metadata"].items():
                if "chunks" in tensor.state and "_extra_state" not in key:
                    self._add(key, tensor.state, places)
            ends: dict[Path, int] = defaultdict(int)
            for path, span in places.values():
                ends[path] = max(ends[path], span.stop)
            for path, end in ends.items():
                if path.stat().st_size < end:
                    raise ConfigError(f"{path} has {path.stat().st_size} bytes, but needs {end}. Copy it again.")
            if place := places.get(("common_state/shard_0_1", None)):  # Newer versions write no common.pt.
                self.common = Archive(*place).content[0]
            else:
                self.common = Archive(folder / "common.pt").content

    def _add(self, key: str, tensor: dict[str, Any], places: dict[Any, tuple[Path, range]]) -> None:
        """A stack of layers is listed as one tensor for each layer."""
        before, found, after = respelled(key, local=False).partition("decoder.layers.")
        stacked = bool(found) and not after[0].isdecimal()
        for chunk in tensor["chunks"]:
            offsets, sizes = (chunk.state[field].args[0] for field in ("offsets", "sizes"))
            box = tuple(range(start, start + size) for start, size in zip(offsets, sizes, strict=True))
            name = before + found + (f"{offsets[0]}." if stacked else "") + after
            self._shapes[name] = tensor["size"].args[0][stacked:]
            self._entries[name].append(_Entry(box[stacked:], *places[key, offsets]))

    def keys(self) -> set[str]:
        return set(self._shapes)

    def rows(self, key: str) -> int:
        return self._shapes[key][0]

    def chunks(self, key: str, fused: Fused) -> list[TensorShard] | None:
        """None unless the tensor is stored in the shape of `fused`."""
        if self._shapes.get(key) != fused.shape:
            return None
        return [TensorShard(entry.box, partial(self._read, key, entry)) for entry in self._entries[key]]

    def _read(self, key: str, entry: _Entry, part: Box) -> Tensor:
        return self._locate(key, entry).read(_inside(part, entry.box))

    @staticmethod
    def _find(key: str, entry: _Entry) -> StoredTensor:
        archive, axes = Archive(entry.path, entry.span), len(entry.box)
        tensor = archive.tensor(archive.content, key)
        if tensor.shape[-axes:] != tuple(map(len, entry.box)):
            raise ConfigError(f"{entry.path} does not hold {key} as {METADATA} lists it. Copy both from one save.")
        return tensor._replace(shape=tensor.shape[-axes:], strides=tensor.strides[-axes:])


def _address(index: dict[str, Any]) -> tuple[str, tuple[int, ...] | None]:
    offset = index.get("offset")
    return index["fqn"], offset and offset.args[0]


def _place(folder: Path, storage: dict[str, Any]) -> tuple[Path, range]:
    name, offset = storage["relative_path"], storage["offset"]
    if Path(name).name != name:
        raise ValueError(f"it names {name}, which lies outside the folder")
    return folder / name, range(offset, offset + storage["length"])
