"""Times taken in turns, and the memory of a whole process."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median


def in_turns(ours: Callable[[], object], theirs: Callable[[], object], rounds: int) -> tuple[float, float, float]:
    """The median seconds of each, and our median speed against theirs. Each goes first in every other round."""
    times: tuple[list[float], list[float]] = [], []
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):
            started = time.perf_counter()
            (ours, theirs)[side]()
            times[side].append(time.perf_counter() - started)
    return median(times[0]), median(times[1]), median(other / own for own, other in zip(*times, strict=True))


def peak_bytes(work: Callable[[], object]) -> int:
    """The most memory that a new process holds while it does `work`, imports included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_after, work).result()


def _peak_after(work: Callable[[], object]) -> int:
    work()
    # getrusage would report the parent's peak, which a child inherits.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
