"""All communication. Shards may be unequal, and only contiguous tensors reach the backend."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megasp.layout._split import Ranges, ranges_of
from megasp.mpu._stopwatch import Stopwatch

T = TypeVar("T")
Message = tuple[int, Tensor]  # A peer's rank in the group, and the tensor to send or to fill.
Timer = Callable[[], AbstractContextManager[object]]

# torch 2.13 renames these two and deprecates the old names.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


class Pending(Generic[T]):
    """Communication in flight. Until `wait` returns, leave its inputs alone and its outputs unread."""

    def __init__(
        self, works: Sequence[Any], finish: Callable[[], T], keep: object = None, timer: Timer = nullcontext
    ) -> None:
        self._works, self._finish, self._keep, self._timer = works, finish, keep, timer

    def wait(self) -> T:
        with self._timer():
            for work in self._works:
                work.wait()
            return self._finish()

    def then(self, result: Tensor) -> "Pending[Tensor]":
        """The same communication, with `result` as its value."""
        return Pending([self], lambda: result)


def ready(value: T) -> Pending[T]:
    return Pending([], lambda: value)


class Group:
    """Some ranks, and the collectives between them. With no process group, it is this rank alone."""

    def __init__(self, handle: dist.ProcessGroup | None = None, stopwatch: Stopwatch | None = None) -> None:
        self.handle = handle
        self._timer: Timer = stopwatch.running if stopwatch else nullcontext
        self.rank, self.size = (0, 1) if handle is None else (handle.rank(), handle.size())
        # gloo's own reduce-scatter takes two to four times as long as sends and receives.
        self.prefers_collectives = handle is not None and "cpu:gloo" not in dist.get_backend_config(handle)
        self._host_only = handle is not None and "cuda:gloo" in dist.get_backend_config(handle)

    def __deepcopy__(self, _: object) -> "Group":
        return self  # A copy of a layer works with the same ranks.

    def all_reduce(self, x: Tensor) -> Pending[Tensor]:
        """Sum `x` over the group, in place if it is contiguous."""
        if self.size == 1:
            return ready(x)
        x = x.contiguous()
        wire = self._outgoing(x)
        work = dist.all_reduce(wire, group=self.handle, async_op=True)
        return Pending([work], lambda: x if wire is x else x.copy_(wire, non_blocking=True), timer=self._timer)

    def all_gather(self, x: Tensor, ranges: Ranges, out: Tensor | None = None) -> Pending[Tensor]:
        """Join the ranks' rows `ranges`. If given, `out` is contiguous, and `x` is this rank's rows of it."""
        if self.size == 1:
            return ready(x if out is None else out)
        whole = x.new_empty(ranges[-1].stop, *x.shape[1:]) if out is None else out
        x = x.contiguous()
        if self._takes_collective(ranges):
            work = getattr(dist, _ALL_GATHER)(whole, x, group=self.handle, async_op=True)
            return Pending([work], lambda: whole, x, self._timer)
        peers = [peer for peer in range(self.size) if out is None or peer != self.rank]
        receives = [(peer, rows(whole, ranges[peer])) for peer in peers]
        return self.exchange([(peer, x) for peer in peers], receives).then(whole)

    def reduce_scatter(self, x: Tensor, ranges: Ranges, in_place: bool = False) -> Pending[Tensor]:
        """Return this rank's rows of the sum of `x`. With `in_place`, `x` is contiguous and they stay in it."""
        if self.size == 1:
            return ready(x)
        x = x.contiguous()
        mine = rows(x, ranges[self.rank])
        if self._takes_collective(ranges):
            out = mine if in_place else torch.empty_like(mine)
            work = getattr(dist, _REDUCE_SCATTER)(out, x, group=self.handle, async_op=True)
            return Pending([work], lambda: out, x, self._timer)
        out = mine if in_place else mine.clone()
        peers = [peer for peer in range(self.size) if peer != self.rank]
        sends = [(peer, rows(x, ranges[peer])) for peer in peers]
        return self.exchange(sends, [(peer, out) for peer in peers], add=True).then(out)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message], add: bool = False) -> Pending[None]:
        """Send and receive in one batch. Arrivals overwrite their tensors, or add to them in rank order.

        The tensors for one peer travel as one message, so they share a type, and both ends list them in
        the same order.
        """
        outgoing = {peer: _pack(tensors) for peer, tensors in _by_peer(sends).items()}
        operations, arrivals = [], []
        for peer, tensors in _by_peer(receives).items():
            if peer == self.rank:
                arrivals.append((outgoing.pop(peer), tensors))
                continue
            buffer = tensors[0]
            if (staged := self._is_staged(buffer)) or add or len(tensors) > 1 or not buffer.is_contiguous():
                size = sum(tensor.numel() for tensor in tensors)
                buffer = _on_host(buffer, size) if staged else buffer.new_empty(size)
                arrivals.append((buffer, tensors))
            operations.append(dist.P2POp(dist.irecv, buffer, group=self.handle, group_peer=peer))
        for peer, buffer in outgoing.items():
            operations.append(dist.P2POp(dist.isend, self._outgoing(buffer), group=self.handle, group_peer=peer))

        def unpack() -> None:
            for buffer, tensors in arrivals:
                pieces = (
                    buffer.to(tensors[0].device, non_blocking=True)
                    .view(-1)
                    .split([tensor.numel() for tensor in tensors])
                )
                for tensor, piece in zip(tensors, pieces, strict=True):
                    (tensor.add_ if add else tensor.copy_)(piece.view(tensor.shape))

        with self._timer():  # gloo copies what it can before it returns.
            works = dist.batch_isend_irecv(operations) if operations else []
        return Pending(works, unpack, operations, self._timer)

    def all_gather_json(self, value: Any, device: torch.device) -> list[Any]:
        """Every rank's `value`, with no pickling. It waits for the device, so keep it out of a step."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(device)
        lengths = self.all_gather_sizes(len(text), device)
        padded = torch.nn.functional.pad(text, (0, max(lengths) - len(text)), value=ord(" "))
        return [json.loads(row.numpy().tobytes()) for row in self.stack(padded).cpu()]

    def all_gather_sizes(self, size: int, device: torch.device) -> list[int]:
        return self.stack(torch.tensor(size, device=device)).tolist()

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's `x`, along a new first axis."""
        return self.all_gather(x[None], ranges_of([1] * self.size)).wait()

    def barrier(self, device: torch.device) -> None:
        self.all_reduce(torch.zeros(1, device=device)).wait().item()

    def _is_staged(self, x: Tensor) -> bool:
        """gloo reaches only host memory, which is also what devices that share no backend have in common."""
        return self._host_only and not x.is_cpu

    def _outgoing(self, x: Tensor) -> Tensor:
        return _on_host(x, x.numel()).copy_(x.view(-1)).view(x.shape) if self._is_staged(x) else x

    def _takes_collective(self, ranges: Ranges) -> bool:
        return self.prefers_collectives and len(set(map(len, ranges))) == 1


def _on_host(like: Tensor, size: int) -> Tensor:
    return torch.empty(size, dtype=like.dtype, pin_memory=like.is_cuda)


def rows(x: Tensor, span: range) -> Tensor:
    return x[span.start : span.stop]


def _by_peer(messages: Sequence[Message]) -> dict[int, list[Tensor]]:
    tensors = defaultdict(list)
    for peer, tensor in messages:
        if tensor.numel():
            tensors[peer].append(tensor.detach())
    return dict(sorted(tensors.items()))


def _pack(tensors: list[Tensor]) -> Tensor:
    return tensors[0].contiguous() if len(tensors) == 1 else torch.cat([t.reshape(-1) for t in tensors])
