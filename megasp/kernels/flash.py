"""PyTorch's FlashAttention on CUDA, by the operator that takes windows, packed documents and dropout together.

Its window lies around the diagonal that ends in the last key.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megasp.layout.tiles import AttentionMask, Tile

Triple = tuple[Tensor, Tensor, Tensor]


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def flash_obstacle(q: Tensor, dropout: float) -> str | None:
    """Why FlashAttention cannot train on `q`, which is on a GPU, or None if it can."""
    return _obstacle(q.device, q.dtype, q.shape[-1] + _padding(q), dropout > 0)


@cache
def _obstacle(device: torch.device, dtype: torch.dtype, head_size: int, dropout: bool) -> str | None:
    major, minor = capability(device)
    if dtype.itemsize != 2:
        return "it needs --bf16 or --fp16"
    if major < 8 or not torch.backends.cuda.is_flash_attention_available():
        return "it needs an Ampere GPU or a later one, and a PyTorch that was built with it"
    if head_size > 256:
        return "it takes heads of up to 256 channels"
    little_shared_memory = (major == 8 and minor >= 6) or major == 12
    if little_shared_memory and head_size > 192 and (head_size <= 224 or dropout):
        return "on this GPU, heads of over 192 channels need over 224, and --attention-dropout 0"
    return None


def _padding(x: Tensor) -> int:
    """The kernel takes heads of multiples of 8 channels. Zeros change no score, given the true size's scale."""
    return -x.shape[-1] % 8


def _padded(x: Tensor) -> Tensor:
    return F.pad(x, (0, _padding(x))) if _padding(x) else x


@lru_cache(maxsize=64)  # Every layer asks the same.
def _offsets(edges: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    """The edges of documents on the device, without waiting for it, and the longest one's length."""
    host = torch.tensor(edges, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True), max(stop - start for start, stop in pairwise(edges))


def end_to_end(attend: Callable[[Triple, Tensor, int], Tensor], qkv: Triple, mask: AttentionMask) -> Tensor:
    """Call `attend` on [b * s, n, d], with the documents' offsets and the longest one's length. Gives [s, b, n, d]."""
    length, samples = qkv[0].shape[:2]
    edges = [n * length + start for n, starts in enumerate(mask.starts or [()] * samples) for start in (0, *starts)]
    q, k, v = (x.transpose(0, 1).flatten(0, 1) for x in qkv)
    out = attend((q, k, v), *_offsets((*edges, samples * length), q.device))
    return out.view(samples, length, *q.shape[1:]).transpose(0, 1)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, dropout: float) -> Tensor:
    """Whole sequences of [s, b, n, d] in one call."""
    size = q.shape[-1]
    options = _band(-1 if mask.window is None else mask.window, 0 if mask.causal else -1, dropout, size)

    def attend(qkv: Sequence[Tensor], offsets: Tensor | None, longest: int) -> Tensor:
        forward = torch.ops.aten._flash_attention_forward.default
        return forward(*qkv, offsets, offsets, longest, longest, return_debug_mask=False, **options)[0]

    padded = _padded(q), _padded(k), _padded(v)
    if mask.starts is None:  # It takes samples at any strides, so they need no copy.
        out = attend([x.transpose(0, 1) for x in padded], None, len(q)).transpose(0, 1)
    else:
        out = end_to_end(attend, padded, mask)
    return out[..., :size] if _padding(q) else out


def _band(left: int, right: int, dropout: float, head_size: int) -> dict[str, Any]:
    """-1 is unlimited. The operator takes an unlimited left with a right of 0 for its causal case."""
    window = {"is_causal": False, "window_size_left": left, "window_size_right": right}
    return window | {"dropout_p": dropout, "scale": head_size**-0.5}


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

    def __init__(self, dropout: float, head_size: int) -> None:
        self._dropout, self._head_size = dropout, head_size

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
        out, lse, *state, _ = torch.ops.aten._flash_attention_forward.default(
            q, k, v, return_debug_mask=False, **options
        )
        return self._ours(out, tile), lse.view(qkv[0].shape[:-1]), state

    def backward(self, tile: Block, qkv: Triple, out: Tensor, lse: Tensor, grad: Tensor, state: Any) -> Triple:
        tensors, lse = (_theirs(x, tile) for x in (grad, *qkv, out)), lse[0] if isinstance(tile, Diagonal) else lse
        q_grad, k_grad, v_grad = torch.ops.aten._flash_attention_backward.default(
            *tensors, lse.contiguous(), rng_state=state[0], unused=state[1], **self._options(tile, out.device)
        )
        return self._ours(q_grad, tile), self._ours(k_grad, tile), self._ours(v_grad, tile)

    def _options(self, tile: Block, device: torch.device) -> dict[str, Any]:
        if isinstance(tile, Diagonal):
            offsets, queries = _offsets(tile.edges, device)
            keys, left, right = queries, -tile.first if -tile.first < queries else -1, 0
        else:
            offsets, queries, keys = None, len(tile.queries), len(tile.keys)
            left = keys - queries - tile.first if tile.hides_earlier else -1
            right = tile.last - (keys - queries) if tile.hides_later else -1
        sizes = {"cum_seq_q": offsets, "cum_seq_k": offsets, "max_q": queries, "max_k": keys}
        return sizes | _band(left, right, self._dropout, self._head_size)

    def _ours(self, x: Tensor, tile: Block) -> Tensor:
        """The inverse of `_theirs`."""
        x = (x[None] if isinstance(tile, Diagonal) else x).transpose(1, 2)
        return x if x.shape[-1] == self._head_size else x[..., : self._head_size]


def _theirs(x: Tensor, tile: Block) -> Tensor:
    """[b, n, s, d] -> [b, s, n, d], or [s, n, d] for documents"""
    return _padded(x[0].transpose(0, 1) if isinstance(tile, Diagonal) else x.transpose(1, 2))
