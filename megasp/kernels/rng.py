"""Random numbers that are a function of a seed and of logical coordinates, never of a rank."""

import zlib
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megasp.layout.boxes import Box, intersect, shape_of, within

_TILE = 256
_HASHED_AT_ONCE = 2**24  # Elements of a dropout mask. Unless they are fused, each takes 16 bytes on the way.


def stream(seed: int, name: str, *coordinates: int) -> np.random.Generator:
    """Return an independent generator for each combination of seed, name and coordinates."""
    return np.random.default_rng([seed, zlib.crc32(name.encode()), *coordinates])


def normal_box(seed: int, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
    """Return the part `box` of the standard normal tensor `name`, whose unsharded shape is `shape`.

    Each tile of that tensor has its own generator, so a rank draws only the tiles that its shard touches.
    """
    values = np.empty(shape_of(box), np.float32)
    edges = [1] * (len(shape) - 2) + [_TILE] * min(len(shape), 2)  # Each expert of a stack has its own tiles.
    starts = (range(axis.start // edge * edge, axis.stop, edge) for axis, edge in zip(box, edges, strict=True))
    for corner in product(*starts):
        tile = tuple(range(at, min(at + edge, size)) for at, edge, size in zip(corner, edges, shape, strict=True))
        if common := intersect(tile, box):
            drawn = stream(seed, name, *corner).standard_normal(shape_of(tile), dtype=np.float32)
            values[within(common, box)] = drawn[within(common, tile)]
    return torch.from_numpy(values)


class DropoutMask(NamedTuple):
    """Keeps element (token, column) by the top bits of `a[token] * c[column] + b[token]` modulo 2**32.

    `c` is uniform and `a` is odd, so a token's columns are exactly independent and uniform. That costs
    one multiply-add an element, and needs no generator state to shard, save or replay.
    """

    tokens: Tensor  # [s, b, 2]: a and b
    columns: Tensor  # [h]: c
    rate: float

    def apply(self, x: Tensor) -> Tensor:
        """Apply dropout to `x`, which is [s, b, h]."""
        if torch.compiler.is_compiling() or x.numel() <= _HASHED_AT_ONCE:
            keep = self._keeps(self.tokens)
        else:
            keep = torch.cat([self._keeps(own) for own in self.tokens.chunk(-(-x.numel() // _HASHED_AT_ONCE))])
        return torch.where(keep, x, 0.0).div_(1 - self.rate)

    def _keeps(self, tokens: Tensor) -> Tensor:
        a, b = tokens.unsqueeze(-1).unbind(-2)
        return (torch.addcmul(b, a, self.columns) & (2**32 - 1)) >= round(self.rate * 2**32)


def token_keys(seed: int, sample: int, seq_length: int) -> NDArray[np.int64]:
    """Draw `DropoutMask.tokens` for the run's sample number `sample`, as [s, 2]."""
    keys = stream(seed, "dropout tokens", sample).integers(2**32, size=(seq_length, 2))
    keys[:, 0] = keys[:, 0] >> 1 | 1  # 31 bits, so that the product fits int64.
    return keys


def column_keys(seed: int, site: str, width: int) -> Tensor:
    """Draw `DropoutMask.columns` for the dropout named `site`, as [width]."""
    return torch.from_numpy(stream(seed, f"dropout {site}").integers(2**32, size=width))
