"""PyTorch's FlashAttention on CUDA, by the operator that takes windows, packed documents and dropout together.

Its window lies around the diagonal that ends in the last key.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megasp.layout._tiles import Sight, Tile

Triple = tuple[Tensor, Tensor, Tensor]


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def takes_flash(q: Tensor) -> bool:
    fits = q.is_cuda and q.element_size() == 2 and q.shape[-1] in range(8, 193, 8)
    return fits and capability(q.device) >= (8, 0) and torch.backends.cuda.is_flash_attention_available()


@lru_cache(maxsize=64)  # Every layer asks the same.
def _offsets(edges: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    """The edges of documents on the device, without waiting for it, and the longest one's length."""
    host = torch.tensor(edges, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True), max(stop - start for start, stop in pairwise(edges))


def end_to_end(attend: Callable[[Triple, Tensor, int], Tensor], qkv: Triple, sight: Sight) -> Tensor:
    """Call `attend` on [b * s, n, d], with the documents' offsets and the longest one's length. Gives [s, b, n, d]."""
    length, samples = qkv[0].shape[:2]
    edges = [n * length + start for n, starts in enumerate(sight.starts or [()] * samples) for start in (0, *starts)]
    q, k, v = (x.transpose(0, 1).flatten(0, 1) for x in qkv)
    out = attend((q, k, v), *_offsets((*edges, samples * length), q.device))
    return out.view(samples, length, *q.shape[1:]).transpose(0, 1)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, sight: Sight, dropout: float) -> Tensor:
    """Whole sequences of [s, b, n, d] in one call."""

    def attend(qkv: Triple, offsets: Tensor, longest: int) -> Tensor:
        reach = _reach(-1 if sight.window is None else sight.window, 0 if sight.causal else -1, dropout)
        forward = torch.ops.aten._flash_attention_forward
        return forward(*qkv, offsets, offsets, longest, longest, return_debug_mask=False, **reach)[0]

    return end_to_end(attend, (q, k, v), sight)


def _reach(left: int, right: int, dropout: float) -> dict[str, Any]:
    """-1 is unlimited. The operator takes an unlimited left with a right of 0 for its causal case."""
    return {"dropout_p": dropout, "is_causal": False, "window_size_left": left, "window_size_right": right}


class Diagonal(NamedTuple):
    """Square causal tiles of one sample, corner to corner: its documents."""

    samples: slice
    queries: range
    keys: range
    first: int
    edges: tuple[int, ...]  # Counted from its first row.

    def joined(self, tile: Tile) -> "Diagonal | None":
        corner = self.samples, self.queries.stop, self.keys.stop, self.first
        if corner != (tile.samples, tile.queries.start, tile.keys.start, tile.first):
            return None
        queries, keys = range(self.queries.start, tile.queries.stop), range(self.keys.start, tile.keys.stop)
        return self._replace(queries=queries, keys=keys, edges=(*self.edges, len(queries)))


Block = Tile | Diagonal


class CudaFlash:
    """A `TileKernel`. Few documents reach from one run of a ring to another, so only the diagonal has many tiles."""

    def __init__(self, dropout: float) -> None:
        self._dropout = dropout

    def cut(self, work: Sequence[Tile]) -> Iterator[Block]:
        diagonals: list[Diagonal] = []
        for tile in work:
            if tile.samples == slice(None) or tile.last != 0 or len(tile.queries) != len(tile.keys):
                # It caps a window's reach at the number of keys, so such a block gets no more queries than keys.
                yield from tile.blocks(max(-tile.first, len(tile.keys))) if tile.hides_earlier else [tile]
            elif diagonals and (longer := diagonals[-1].joined(tile)):
                diagonals[-1] = longer
            else:
                diagonals.append(Diagonal(tile.samples, tile.queries, tile.keys, tile.first, (0, len(tile.keys))))
        yield from diagonals

    def forward(self, tile: Block, qkv: Triple) -> tuple[Tensor, Tensor, Any]:
        q, k, v = (_theirs(x, tile) for x in qkv)
        options = self._options(tile, q.device)
        out, lse, *state, _ = torch.ops.aten._flash_attention_forward(q, k, v, return_debug_mask=False, **options)
        return _ours(out, tile), lse.view(qkv[0].shape[:-1]), state

    def backward(self, tile: Block, qkv: Triple, out: Tensor, lse: Tensor, grad: Tensor, state: Any) -> Triple:
        tensors, lse = (_theirs(x, tile) for x in (grad, *qkv, out)), lse[0] if isinstance(tile, Diagonal) else lse
        q_grad, k_grad, v_grad = torch.ops.aten._flash_attention_backward(
            *tensors, lse.contiguous(), rng_state=state[0], unused=state[1], **self._options(tile, out.device)
        )
        return _ours(q_grad, tile), _ours(k_grad, tile), _ours(v_grad, tile)

    def _options(self, tile: Block, device: torch.device) -> dict[str, Any]:
        if isinstance(tile, Diagonal):
            offsets, queries = _offsets(tile.edges, device)
            keys, left, right = queries, -tile.first if -tile.first < queries else -1, 0
        else:
            offsets, queries, keys = None, len(tile.queries), len(tile.keys)
            left = keys - queries - tile.first if tile.hides_earlier else -1
            right = tile.last - (keys - queries) if tile.hides_later else -1
        sizes = {"cum_seq_q": offsets, "cum_seq_k": offsets, "max_q": queries, "max_k": keys}
        return sizes | _reach(left, right, self._dropout)


def _theirs(x: Tensor, tile: Block) -> Tensor:
    """[b, n, s, d] -> [b, s, n, d], or [s, n, d] for documents"""
    return x[0].transpose(0, 1) if isinstance(tile, Diagonal) else x.transpose(1, 2)


def _ours(x: Tensor, tile: Block) -> Tensor:
    return (x[None] if isinstance(tile, Diagonal) else x).transpose(1, 2)
