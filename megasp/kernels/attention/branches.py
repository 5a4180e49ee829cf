"""Trees as variable-length calls: each segment is one sequence of queries, with the keys of its path gathered.

A shared key is copied once for each branch that sees it. The copies live only during a call, and are not saved.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megasp.kernels.attention.tiles import AttentionMask, Part, Segment, Tile, tiles_between
from megasp.layout.split import Ranges

# A call gathers as many keys as there are, and as many more as fit these bytes: half of the workspace that the memory
# estimate reserves. Beyond that, trees make several calls, each of which is large enough to hide the next one's launch.
_SPARE_BYTES = 2**28


@dataclass(frozen=True, eq=False)
class Branches:
    """Adjacent segments of one sample, which run as one variable-length call."""

    samples: slice
    queries: range
    keys: range  # The rows from which keys are gathered.
    query_edges: np.ndarray  # The segments' boundaries, counted from the first of `queries`.
    key_edges: np.ndarray  # Their boundaries among the gathered keys.
    gathered: np.ndarray  # Each gathered key's row, counted from the first of `keys`.
    causal: bool  # A segment's last keys are its own. Otherwise all its keys come before it.
    window: int | None


class BranchIndices(NamedTuple):
    """What a call on `Branches` needs on the device."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    gathered: Tensor
    copies: Tensor  # The gathered keys, sorted by their row.
    first_copies: Tensor  # Where each row's copies start among those.
    # Both are at least 2, since FlashAttention takes a bound of 1 for decoding.
    max_seqlen_q: int
    max_seqlen_k: int

    def gather(self, x: Tensor) -> Tensor:
        """Copy the keys or values [rows, n, d] for each branch."""
        return x.index_select(0, self.gathered)

    def sum_copies(self, grad: Tensor) -> Tensor:
        """Run `gather` backward. A bag of embeddings sums in fp32, in a fixed order and in one kernel."""
        return F.embedding_bag(self.copies, grad.flatten(1), self.first_copies, mode="sum").unflatten(1, grad.shape[1:])


@lru_cache(maxsize=64)  # Every layer asks the same.
def indices_on(device: torch.device, block: Branches) -> BranchIndices:
    """Copy the indices of `block` to the device, in one transfer and without a sync."""
    counts = np.bincount(block.gathered, minlength=len(block.keys))
    copies = np.argsort(block.gathered, kind="stable")
    arrays = block.query_edges, block.key_edges, block.gathered, copies, counts.cumsum() - counts
    host = torch.from_numpy(np.concatenate(arrays, dtype=np.int32))
    on_device = (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)
    longest = (max(2, int(np.diff(edges).max())) for edges in arrays[:2])
    return BranchIndices(*on_device.split([len(array) for array in arrays]), *longest)


def spare_keys(heads: int, head_size: int) -> int:
    """Count the gathered keys that fit the spare bytes, for so many query `heads`.

    A key, its value and their gradients have 16 bits. Under GQA, FlashAttention makes those for each query head.
    """
    return _SPARE_BYTES // (4 * heads * head_size * 2)


@lru_cache(maxsize=64)
def branches(queries: Ranges, keys: Ranges, mask: AttentionMask, spare: int = 0) -> Sequence[Branches | Tile]:
    """Cover each unmasked pair of a query and a key exactly once, for arguments like those of `tiles`.

    `queries` and `keys` are equal or share no position. A call's window counts gathered keys, so in a ring, those
    that lie at a window's edge beyond another rank's tokens are left as tiles. `spare` is from `spare_keys`.
    """
    assert mask.starts is not None
    most_keys, length = sum(map(len, keys)) + spare, max(run.stop for run in (*queries, *keys))
    blocks: list[Branches | Tile] = []
    left_over: list[Tile] = []
    for sample in range(len(mask.starts)):
        samples = slice(sample, sample + 1)
        call: list[tuple[range, np.ndarray]] = []
        call_keys = 0
        for part, path in _paths(mask.segments(sample, length), queries, keys):
            apart, rows = path.within(part, mask.window, own=queries == keys)
            left_over += tiles_between(samples, [part], apart, -(mask.window or 0), 0)
            if not len(rows):
                continue
            if call and (call[-1][0].stop != part.rows.start or call_keys + len(rows) > most_keys):
                blocks.append(_joined(samples, call, queries == keys, mask.window))
                call, call_keys = [], 0
            call.append((part.rows, rows))
            call_keys += len(rows)
        if call:
            blocks.append(_joined(samples, call, queries == keys, mask.window))
    return blocks + left_over


class _Path(NamedTuple):
    """The local keys along a path from a root: their rows, and how many tokens come before each on the path."""

    rows: np.ndarray
    depths: np.ndarray

    def extended(self, part: Part) -> "_Path":
        steps = np.arange(len(part.rows), dtype=np.int32)
        return _Path(np.append(self.rows, part.rows.start + steps), np.append(self.depths, part.depth + steps))

    def within(self, queries: Part, window: int | None, own: bool) -> tuple[list[Part], np.ndarray]:
        """Split the keys that `queries` see into those that need tiles, and the rows of those that can be gathered."""
        end = queries.depth + len(queries.rows)
        if window is None:
            return [], self.rows
        seen_by_first, seen_by_all = self.depths.searchsorted([queries.depth - window, end - 1 - window])
        cut = seen_by_all
        if own:  # The call's window is right for the keys that run up to the queries without a gap.
            gaps = self.depths - np.arange(len(self.depths))
            cut = min(cut, max(seen_by_first, gaps.searchsorted(gaps[-1])))
        rows, depths = self.rows[seen_by_first:cut], self.depths[seen_by_first:cut]
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(depths) != 1)) + 1
        edges = pairwise([0, *breaks, len(rows)] if len(rows) else [])
        return [Part(int(depths[a]), range(rows[a], rows[b - 1] + 1)) for a, b in edges], self.rows[cut:]


def _paths(segments: Sequence[Segment], queries: Ranges, keys: Ranges) -> Iterator[tuple[Part, _Path]]:
    """Yield each part of a segment among the queries, with the keys of its path up to its end."""
    to_end = {-1: _Path(np.zeros(0, np.int32), np.zeros(0, np.int32))}
    for number, segment in enumerate(segments):
        path, key_parts = to_end[segment.parent], segment.parts(keys)
        for part in segment.parts(queries):
            while key_parts and key_parts[0].depth <= part.depth:
                path = path.extended(key_parts.pop(0))
            yield part, path
        for part in key_parts:
            path = path.extended(part)
        to_end[number] = path


def _joined(samples: slice, call: Sequence[tuple[range, np.ndarray]], causal: bool, window: int | None) -> Branches:
    query_rows, key_rows = zip(*call, strict=True)
    gathered = np.concatenate(key_rows)
    keys = range(gathered.min(), gathered.max() + 1)
    return Branches(
        samples=samples,
        queries=range(query_rows[0].start, query_rows[-1].stop),
        keys=keys,
        query_edges=np.cumsum([0, *map(len, query_rows)]),
        key_edges=np.cumsum([0, *map(len, key_rows)]),
        gathered=gathered - keys.start,
        causal=causal,
        window=window if causal else None,
    )
