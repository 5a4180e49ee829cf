"""Attention masks as tiles: rectangles of the score matrix that a kernel can compute without a dense mask.

A tile pairs a range of queries with a range of keys from one segment. Inside it, the unmasked scores form a band along
the diagonal. Tiles are trimmed, so no row and no column of a tile is masked entirely.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from megasp.layout.split import Ranges

_UNLIMITED = 2**40
ALL_SAMPLES = slice(None)  # The samples of a tile without packed documents.


class AttentionMask(NamedTuple):
    """A query attends to the keys of its own segment, up to itself if `causal`, and to those of its ancestors.

    A segment is a packed document, or a part of a tree of sequences that share their first tokens. Trees are causal,
    their segments are in depth-first order, and a window counts the tokens along a path.
    """

    causal: bool = True
    window: int | None = None  # Sliding window: it attends to at most this many earlier keys.
    starts: tuple[tuple[int, ...], ...] | None = None  # For each sample, where its later segments start.
    # For each sample and each of its segments, the segment whose end it continues, or -1. None if all are roots.
    parents: tuple[tuple[int, ...], ...] | None = None

    @property
    def has_branches(self) -> bool:
        """Tell whether any segment continues another."""
        return self.parents is not None and any(max(row) >= 0 for row in self.parents)

    def segments(self, sample: int, length: int) -> list["Segment"]:
        """List the segments of a sample, the last of which ends at `length`."""
        starts = self.starts[sample] if self.starts else ()
        parents = self.parents[sample] if self.parents else (-1,) * (len(starts) + 1)
        found: list[Segment] = []
        for (start, stop), parent in zip(pairwise((0, *starts, length)), parents, strict=True):
            found.append(Segment(start, stop, 0 if parent < 0 else found[parent].end_depth, parent))
        return found

    def in_one_row(self, length: int) -> "AttentionMask":
        """Return the mask of these trees for one sample that joins all the samples, of `length` tokens each."""
        assert self.starts is not None
        assert self.parents is not None
        starts = [n * length + start for n, row in enumerate(self.starts) for start in (0, *row)]
        firsts = accumulate(map(len, self.parents[:-1]), initial=0)
        rows = zip(firsts, self.parents, strict=True)
        parents = [-1 if parent < 0 else first + parent for first, row in rows for parent in row]
        return self._replace(starts=(tuple(starts[1:]),), parents=(tuple(parents),))


class Segment(NamedTuple):
    """The positions from `start` to `stop` of a sample, whose ancestors have `depth` tokens."""

    start: int
    stop: int
    depth: int
    parent: int

    @property
    def end_depth(self) -> int:
        return self.depth + self.stop - self.start

    def parts(self, runs: Ranges) -> "list[Part]":
        """Return the parts of this segment in a tensor that holds the positions `runs`."""
        found, row = [], 0
        for run in runs:
            start, stop = max(self.start, run.start), min(self.stop, run.stop)
            if start < stop:
                rows = range(row + start - run.start, row + stop - run.start)
                found.append(Part(self.depth + start - self.start, rows))
            row += len(run)
        return found


class Part(NamedTuple):
    """Consecutive rows of a local tensor, the first of which has `depth` tokens before it on its path."""

    depth: int
    rows: range


def mean_keys_seen(seq_length: int, window: int | None) -> float:
    """Count the keys that the average query sees, if each sees itself and up to `window` earlier tokens."""
    reach = seq_length if window is None else min(window + 1, seq_length)
    return reach * (2 * seq_length - reach + 1) / (2 * seq_length)


class Tile(NamedTuple):
    """Query i of the tile attends to the tile's keys from i + `first` to i + `last`, both included."""

    samples: slice
    queries: range  # Rows of the local tensors, not positions in the sequence.
    keys: range
    first: int
    last: int

    @property
    def hides_earlier(self) -> bool:
        """Tell whether some query has masked keys before its band, as a sliding window causes."""
        return len(self.queries) - 1 + self.first > 0

    @property
    def hides_later(self) -> bool:
        """Tell whether some query has masked keys after its band, as causality causes."""
        return self.last < len(self.keys) - 1

    def trimmed(self) -> "Tile":
        """Return this tile without the queries and keys that are masked entirely."""
        top = max(-self.last, 0)
        bottom = max(len(self.keys) - self.first, 0)
        queries = self.queries[top:bottom]
        first, last = self.first + top, self.last + top
        left = max(first, 0)
        right = max(len(queries) + last, 0)
        return Tile(self.samples, queries, self.keys[left:right], first - left, last - left)

    def joined(self, other: "Tile") -> "Tile | None":
        """Join two tiles into one, or return None.

        Neither may hide a key, and `other` must continue this one's queries or its keys.
        """
        if any(tile.hides_earlier or tile.hides_later for tile in (self, other)):
            return None
        below = self.keys == other.keys and self.queries.stop == other.queries.start
        beside = self.queries == other.queries and self.keys.stop == other.keys.start
        if not (below or beside):
            return None
        queries, keys = range(self.queries.start, other.queries.stop), range(self.keys.start, other.keys.stop)
        return Tile(self.samples, queries, keys, -_UNLIMITED, _UNLIMITED)

    def blocks(self, rows: int) -> Iterator["Tile"]:
        """Yield the tile in blocks of up to `rows` queries, each with only the keys that it sees."""
        for top in range(0, len(self.queries), rows):
            block = Tile(self.samples, self.queries[top : top + rows], self.keys, self.first + top, self.last + top)
            yield block.trimmed()


class Tiling(list[Tile]):
    """The tiles of `mask` for some queries and keys. It keeps those, for a kernel that would rather cut them itself."""

    def __init__(self, queries: Ranges, keys: Ranges, mask: AttentionMask) -> None:
        self.queries, self.keys, self.mask = queries, keys, mask


@lru_cache(maxsize=256)  # Every layer asks the same, forward and backward.
def tiles(queries: Ranges, keys: Ranges, mask: AttentionMask) -> Tiling:
    """Return the tiles that cover each unmasked pair of a query and a key exactly once.

    `queries` and `keys` are the ranges of sequence positions that the two tensors hold, ascending and concatenated.
    """
    first = -_UNLIMITED if mask.window is None else -mask.window
    last = 0 if mask.causal else _UNLIMITED
    found, length = Tiling(queries, keys, mask), max(run.stop for run in (*queries, *keys))
    for sample in range(len(mask.starts) if mask.starts else 1):
        # Without packed documents, one tile serves all samples.
        samples = slice(sample, sample + 1) if mask.starts else ALL_SAMPLES
        segments = mask.segments(sample, length)
        for segment in segments:
            query_parts, key_parts = segment.parts(queries), segment.parts(keys)
            if queries == keys and _within_reach(key_parts, -first):
                # Rows are in the order of their positions, so one tile covers them in spite of the gaps.
                query_parts = key_parts = [Part(0, range(key_parts[0].rows.start, key_parts[-1].rows.stop))]
            found += tiles_between(samples, query_parts, key_parts, first, last)
        for ancestor, below, reach in _descendants(segments, -first):
            found += tiles_between(samples, below.parts(queries), ancestor.parts(keys), -reach, 0)
    return found


def tiles_between(samples: slice, queries: Sequence[Part], keys: Sequence[Part], first: int, last: int) -> list[Tile]:
    """Return the tiles in which a query at depth i attends to the keys at depths i + `first` to i + `last`."""
    found: list[Tile] = []
    for query, key in product(queries, keys):
        offset = query.depth - key.depth
        tile = Tile(samples, query.rows, key.rows, first + offset, last + offset).trimmed()
        if not (tile.queries and tile.keys):
            continue
        if found and (larger := found[-1].joined(tile)):
            found[-1] = larger
        else:
            found.append(tile)
    return found


def last_descendants(segments: Sequence[Segment]) -> list[int]:
    """Return the number of the last segment in each segment's subtree, which is its own for a leaf."""
    lasts = list(range(len(segments)))
    for number in reversed(range(len(segments))):
        if (parent := segments[number].parent) >= 0:
            lasts[parent] = max(lasts[parent], lasts[number])
    return lasts


def _descendants(segments: Sequence[Segment], reach: int) -> Iterator[tuple[Segment, Segment, int]]:
    """Yield each segment with each descendant that sees it, and how far back that one's queries reach.

    In depth-first order, a segment's descendants follow it in one range. If all see all of it, they come as one.
    """
    for number, (segment, last) in enumerate(zip(segments, last_descendants(segments), strict=True)):
        if not (subtree := segments[number + 1 : last + 1]):
            continue
        if max(below.end_depth for below in subtree) - 1 - segment.depth <= reach:
            yield segment, Segment(segment.stop, subtree[-1].stop, segment.end_depth, number), _UNLIMITED
        else:
            yield from ((segment, below, reach) for below in subtree if below.depth - reach < segment.end_depth)


def _within_reach(parts: Sequence[Part], reach: int) -> bool:
    """Tell whether there are parts, and their last position sees their first."""
    return bool(parts) and parts[-1].depth + len(parts[-1].rows) - 1 - parts[0].depth <= reach
