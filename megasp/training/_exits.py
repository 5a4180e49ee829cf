"""How a run ends early: all ranks together, because that was asked for or because one has failed."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from megasp.config._base import ConfigError
from megasp.config._notices import tell
from megasp.config._options import ExitConfig
from megasp.mpu._context import ParallelContext
from megasp.mpu._group import Group
from megasp.mpu._lifeline import Lifeline

_ECHO_SECONDS = 1.0  # For news of the failure that may have caused this rank's.
_GRACE_SECONDS = 3.0  # For a rank to end by itself after another has failed.
_ANSWER_SECONDS = 10.0  # For a rank to answer the news of a failure. One that hangs never does.


@contextmanager
def failing_together(hosts: Group) -> Iterator[None]:
    """If the body fails on any rank, or a rank dies, all end within seconds and show that first failure."""

    def abandon(failure: str) -> None:
        if not ended.wait(_GRACE_SECONDS):  # It waits for a rank that will never come.
            _leave(failure)

    ended = threading.Event()
    lifeline = Lifeline(hosts, abandon)
    try:
        yield
    except BaseException as error:
        if isinstance(error, RuntimeError):  # As backends report a lost peer.
            lifeline.wait_for_news(_ECHO_SECONDS)
        own = str(error) if isinstance(error, ConfigError | OSError) else traceback.format_exc(-8).rstrip()
        first = lifeline.tell(f"The first to fail was {lifeline.names[hosts.rank]}: {own}")
        if first or isinstance(error, KeyboardInterrupt) or lifeline.failure.endswith(own):
            raise
        raise ConfigError(lifeline.failure) from None
    finally:
        ended.set()
        lifeline.tell("")
        if not lifeline.close(_ANSWER_SECONDS if lifeline.failure else None):
            _leave(lifeline.failure)


def _leave(failure: str) -> None:
    """End the process, though a thread is stuck."""
    try:
        tell("error", failure)
    finally:  # The log's disk may be the one that is full.
        os._exit(1)


@contextmanager
def stop_requests(config: ExitConfig, context: ParallelContext, started: float) -> Iterator[Callable[[], str | None]]:
    """Give a function that all ranks call between steps. It names the flag that stops them, the same on each."""
    number = signal.Signals[config.exit_signal or "SIGTERM"]
    signals: list[int] = []  # No Event, whose lock a second signal could find taken.
    tests: dict[str, Callable[[], bool]] = {}
    if config.exit_signal_handler:
        tests["--exit-signal-handler"] = lambda: bool(signals)
        handler = signal.signal(number, lambda caught, _: signals.append(caught))
    # One rank of each node looks, which spares a shared disk and finds a file on a local one.
    path = config.stop_file if os.environ.get("LOCAL_RANK", "0") == "0" else None
    if config.stop_file:
        tests["--stop-file"] = lambda: path is not None and path.is_file()
    if minutes := config.exit_duration_in_mins:
        tests["--exit-duration-in-mins"] = lambda: time.monotonic() - started >= 60 * minutes

    def request() -> str | None:
        if not tests:
            return None
        # The step has just waited for the device and for all ranks, so this holds nothing up.
        votes = torch.tensor([float(test()) for test in tests.values()], device=context.device)
        counts = context.world.all_reduce(votes).wait().tolist()
        return next((name for name, count in zip(tests, counts, strict=True) if count), None)

    try:
        yield request
        if path:  # It has been obeyed, and must not stop the next run too.
            path.unlink(missing_ok=True)
    finally:
        if config.exit_signal_handler:
            signal.signal(number, handler)
