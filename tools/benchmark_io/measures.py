"""Measures the times of two implementations side by side, and the memory of a whole process."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median


def time_side_by_side(
    ours: Callable[[], object],
    theirs: Callable[[], object],
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
    before: Callable[[], object] = lambda: None,
) -> tuple[float, float, float]:
    """Return the median seconds of each, and our median speed against theirs. They take turns to go first.

    `before` prepares each turn, and is not timed.
    """
    times: tuple[list[float], list[float]] = [], []
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):
            before()
            started = clock()
            (ours, theirs)[side]()
            times[side].append(clock() - started)
    speeds = [other / own for own, other in zip(*times, strict=True)]
    return median(times[0]), median(times[1]), median(speeds)


def resident_bytes(work: Callable[[], object]) -> tuple[int, int]:
    """Measure a new process's memory once it has imported what `work` needs, and the most that it holds in `work`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_before_and_peak, work).result()


def _before_and_peak(work: Callable[[], object]) -> tuple[int, int]:
    before = _status("VmRSS")
    work()
    return before, _status("VmHWM")


def _status(field: str) -> int:
    """Read a size from Linux. `getrusage` would report the peak of the process that started this one."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])
