"""How long a device is held up, without holding it up to find out."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

_UNTIMED = nullcontext()


class WaitTimer:
    """On a GPU the host does not block, so the time between two events on the compute stream is what counts."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds = 0.0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._on = False

    def running(self) -> AbstractContextManager[None]:
        return self._timed() if self._on else _UNTIMED

    @contextmanager
    def _timed(self) -> Iterator[None]:
        if self._on_gpu:
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            yield
            stop.record()
            self._events.append((start, stop))
        else:
            started = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - started

    def arm(self) -> None:
        self._on = True

    def read(self) -> float:
        """The seconds since `arm`. Call it once the host has waited for the device."""
        seconds = self._seconds + sum(start.elapsed_time(stop) for start, stop in self._events) / 1000
        self._seconds, self._events, self._on = 0.0, [], False
        return seconds
