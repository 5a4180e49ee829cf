"""Reports a failure to ranks that are stuck in a collective. NCCL itself only finds out by its timeout."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from megasp.mpu.tree import Tree

_MESSAGE_BYTES = 8192
_FOREVER = timedelta(days=3650)


class _Neighbour(NamedTuple):
    group: dist.ProcessGroup
    rank: int  # In that group.
    name: str


class FailureChannel:
    """Spreads the first failure over `hosts`, a tree of gloo groups that nothing else uses.

    Each rank sends each neighbour one message: the first failure that it learns of, or an empty one after a good
    run. A thread waits for each neighbour's. A rank that is killed sends none, but its sockets close.
    """

    def __init__(self, hosts: Tree, on_failure: Callable[[str], None]) -> None:
        """`on_failure` runs on one of those threads, when the first failure is another rank's."""
        self._on_failure = on_failure
        self.name = f"rank {hosts.rank} on {socket.gethostname()}"
        self._neighbours: list[_Neighbour] = []
        for group, peers in ((hosts.below, range(1, hosts.below.size)), (hosts.above, range(1))):
            if group.handle is not None:
                names = group.all_gather_json(self.name, hosts.device)
                self._neighbours += [_Neighbour(group.handle, peer, names[peer]) for peer in peers]
        self.failure = ""
        self._lock = threading.Lock()
        self._sent = threading.Event()
        self._threads = [threading.Thread(target=self._listen, args=[peer], daemon=True) for peer in self._neighbours]
        for thread in self._threads:
            thread.start()

    def tell(self, failure: str) -> bool:
        """Send this rank's one message, which is empty after a good run. Returns False if it was already sent."""
        with self._lock:
            if self._sent.is_set():
                return False
            self.failure = failure
            self._sent.set()
            text = failure.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
            message = torch.frombuffer(bytearray(text), dtype=torch.uint8)
            for peer in self._neighbours:
                with suppress(RuntimeError):  # The neighbour is dead.
                    peer.group.send([message], peer.rank, 0).wait()
            return True

    def wait_for_failure(self, seconds: float) -> None:
        """Wait up to `seconds` for a neighbour to report a failure."""
        self._sent.wait(seconds if self._neighbours else 0)

    def close(self, seconds: float | None) -> bool:
        """After `tell`, wait for the neighbours' messages, so that none takes this rank's exit for a death.

        False if one stays silent for `seconds`.
        """
        for thread in self._threads:
            thread.join(seconds)
            if thread.is_alive():
                return False
        return True

    def _listen(self, peer: _Neighbour) -> None:
        message = torch.empty(_MESSAGE_BYTES, dtype=torch.uint8)
        try:
            peer.group.recv([message], peer.rank, 0).wait(_FOREVER)
            failure = message.numpy().tobytes().rstrip(b"\0").decode(errors="replace")
        except RuntimeError:
            failure = f"The run lost {peer.name}, which was killed or crashed. See that node's logs."
        if failure and self.tell(failure):
            self._on_failure(failure)
