"""PyTorch's FlashAttention on CUDA, through the operator that takes sliding windows, packed documents and dropout.

The operator aligns its window bottom-right: around the diagonal that ends in the last key.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from megasp.kernels.attention.branches import Branches, branches, indices_on, spare_keys
from megasp.kernels.attention.tiles import ALL_SAMPLES, AttentionMask, Tile, Tiling

QKV = tuple[Tensor, Tensor, Tensor]


def flash_name() -> str:
    """Name the version of FlashAttention that PyTorch's operators run in this process."""
    return f"FlashAttention {(current_flash_attention_impl() or 'FA2').removeprefix('FA')}"


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """Return the GPU's compute capability, as (major, minor)."""
    return torch.cuda.get_device_capability(device)


def flash_unsupported_reason(q: Tensor, dropout: float) -> str | None:
    """Return why FlashAttention cannot train on `q`, which is on a GPU, or None if it can."""
    return _unsupported_reason(q.device, q.dtype, q.shape[-1] + _padding(q), dropout > 0)


@cache
def _unsupported_reason(device: torch.device, dtype: torch.dtype, head_size: int, dropout: bool) -> str | None:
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
    """Count the channels to add, since the kernel takes head sizes in multiples of 8. Zeros change no score."""
    return -x.shape[-1] % 8


def _padded(x: Tensor) -> Tensor:
    return F.pad(x, (0, _padding(x))) if _padding(x) else x


@lru_cache(maxsize=64)  # Every layer asks the same.
def _cu_seqlens(edges: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    """Copy the document boundaries to the device without a sync, and return them with a bound on the lengths.

    The bound is at least 2, since the operator takes a bound of 1 for decoding, and then regroups the heads.
    """
    host = torch.tensor(edges, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True), max(2, *(stop - start for start, stop in pairwise(edges)))


def attend_packed(attend: Callable[[QKV, Tensor, int], Tensor], qkv: QKV, mask: AttentionMask) -> Tensor:
    """Run a variable-length kernel on packed documents. `qkv` and the result are [s, b, n, d].

    `attend` takes the tensors in THD format, [b * s, n, d], then `cu_seqlens` and `max_seqlen`.
    """
    length, samples = qkv[0].shape[:2]
    edges = [n * length + start for n, starts in enumerate(mask.starts or [()] * samples) for start in (0, *starts)]
    q, k, v = (x.transpose(0, 1).flatten(0, 1) for x in qkv)
    cu_seqlens, max_seqlen = _cu_seqlens((*edges, samples * length), q.device)
    out = attend((q, k, v), cu_seqlens, max_seqlen)
    return out.view(samples, length, q.shape[1], v.shape[2]).transpose(0, 1)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, dropout: float) -> Tensor:
    """Attend over whole sequences of [s, b, n, d] in one call. Check `flash_unsupported_reason` first."""
    assert not mask.has_branches
    size = q.shape[-1]
    left = -1 if mask.window is None else mask.window
    right = 0 if mask.causal else -1
    options = _window_options(left, right, dropout, size)

    def attend(qkv: Sequence[Tensor], cu_seqlens: Tensor | None, max_seqlen: int) -> Tensor:
        forward = torch.ops.aten._flash_attention_forward.default
        return forward(*qkv, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, return_debug_mask=False, **options)[0]

    padded = _padded(q), _padded(k), _padded(v)
    if mask.starts is None:  # The operator takes any batch stride, so this needs no copy.
        out = attend([x.transpose(0, 1) for x in padded], None, len(q)).transpose(0, 1)
    else:
        out = attend_packed(attend, padded, mask)
    return out[..., :size] if _padding(q) else out


def _window_options(left: int, right: int, dropout: float, head_size: int) -> dict[str, Any]:
    """Return the operator's options for a window in which -1 is unlimited.

    A plain or a causal mask is passed as no window at all: under PyTorch 2.11, FlashAttention 4 takes only that form.
    """
    options = {"is_causal": (left, right) == (-1, 0), "dropout_p": dropout, "scale": head_size**-0.5}
    if left == -1 and right <= 0:
        return options
    return options | {"window_size_left": left, "window_size_right": right}


class Diagonal(NamedTuple):
    """Adjacent square causal tiles of one sample. They are packed documents, and run as one variable-length call."""

    samples: slice
    queries: range
    keys: range
    first: int
    edges: tuple[int, ...]  # The document boundaries, counted from the first row.

    def joined(self, tile: Tile) -> "Diagonal | None":
        """Return this diagonal extended by `tile`, or None if `tile` does not continue it."""
        corner = self.samples, self.queries.stop, self.keys.stop, self.first
        if corner != (tile.samples, tile.queries.start, tile.keys.start, tile.first):
            return None
        queries, keys = range(self.queries.start, tile.queries.stop), range(self.keys.start, tile.keys.stop)
        return self._replace(queries=queries, keys=keys, edges=(*self.edges, len(queries)))


Block = Tile | Diagonal | Branches


class CudaFlash:
    """The `TileKernel` that runs any tile on a GPU.

    Few documents span two ranks of a ring, so only the diagonal has many tiles. Those are batched into `Diagonal`s.
    Trees have many tiles anywhere, and run as `Branches`.
    """

    def __init__(self, dropout: float, head_size: int, heads: int = 1) -> None:
        self._dropout, self._head_size, self._spare_keys = dropout, head_size, spare_keys(heads, head_size)

    def blocks(self, mask_tiles: Tiling) -> Iterator[Block]:
        diagonals: list[Diagonal] = []
        work: Sequence[Tile | Branches] = mask_tiles
        if len(mask_tiles) > 1 and mask_tiles.mask.has_branches:
            work = branches(mask_tiles.queries, mask_tiles.keys, mask_tiles.mask, self._spare_keys)
        for tile in work:
            if isinstance(tile, Branches):
                yield tile
            elif tile.samples == ALL_SAMPLES or tile.last != 0 or len(tile.queries) != len(tile.keys):
                if tile.hides_earlier:
                    # The operator caps a window at the number of keys, so a block gets no more queries than keys.
                    yield from tile.blocks(max(-tile.first, len(tile.keys)))
                else:
                    yield tile
            elif diagonals and (longer := diagonals[-1].joined(tile)):
                diagonals[-1] = longer
            else:
                diagonals.append(Diagonal(tile.samples, tile.queries, tile.keys, tile.first, (0, len(tile.keys))))
        yield from diagonals

    def forward(self, tile: Block, qkv: QKV) -> tuple[Tensor, Tensor, Any]:
        q, k, v = _flash_inputs(qkv, tile)
        options = self._options(tile, q.device)
        out, lse, *state, _ = torch.ops.aten._flash_attention_forward.default(
            q, k, v, return_debug_mask=False, **options
        )
        return self._from_flash_layout(out, tile), lse.view(qkv[0].shape[:-1]), state

    def backward(self, tile: Block, qkv: QKV, out: Tensor, lse: Tensor, grad: Tensor, state: Any) -> QKV:
        tensors = _to_flash_layout(grad, tile), *_flash_inputs(qkv, tile), _to_flash_layout(out, tile)
        if not isinstance(tile, Tile):
            lse = lse[0]
        q_grad, k_grad, v_grad = torch.ops.aten._flash_attention_backward.default(
            *tensors, lse, rng_state=state[0], unused=state[1], **self._options(tile, out.device)
        )
        if isinstance(tile, Branches):
            k_grad, v_grad = map(indices_on(out.device, tile).sum_copies, (k_grad, v_grad))
        return (
            self._from_flash_layout(q_grad, tile),
            self._from_flash_layout(k_grad, tile),
            self._from_flash_layout(v_grad, tile),
        )

    def _options(self, tile: Block, device: torch.device) -> dict[str, Any]:
        cu_seqlens = cu_seqlens_k = None
        if isinstance(tile, Branches):
            cu_seqlens, cu_seqlens_k, *_, queries, keys = indices_on(device, tile)
            left = tile.window if tile.window is not None and tile.window < keys else -1
            right = 0 if tile.causal else -1
        elif isinstance(tile, Diagonal):
            cu_seqlens, queries = cu_seqlens_k, keys = _cu_seqlens(tile.edges, device)
            left = -tile.first if -tile.first < queries else -1
            right = 0
        else:
            queries, keys = len(tile.queries), len(tile.keys)
            left = keys - queries - tile.first if tile.hides_earlier else -1
            right = tile.last - (keys - queries) if tile.hides_later else -1
        sizes = {"cum_seq_q": cu_seqlens, "cum_seq_k": cu_seqlens_k, "max_q": queries, "max_k": keys}
        return sizes | _window_options(left, right, self._dropout, self._head_size)

    def _from_flash_layout(self, x: Tensor, tile: Block) -> Tensor:
        """Undo `_to_flash_layout`."""
        x = (x if isinstance(tile, Tile) else x[None]).transpose(1, 2)
        return x if x.shape[-1] == self._head_size else x[..., : self._head_size]


def _to_flash_layout(x: Tensor, tile: Block) -> Tensor:
    """Turn [b, n, s, d] into [b, s, n, d], or into [s, n, d] for a variable-length call."""
    return _padded(x.transpose(1, 2) if isinstance(tile, Tile) else x[0].transpose(0, 1))


def _flash_inputs(qkv: QKV, tile: Block) -> QKV:
    q, k, v = (_to_flash_layout(x, tile) for x in qkv)
    if isinstance(tile, Branches):
        k, v = map(indices_on(q.device, tile).gather, (k, v))
    return q, k, v
