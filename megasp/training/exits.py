"""How a run ends early: all ranks together, because that was asked for or because one has failed."""

import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megasp.config.base import ConfigError
from megasp.config.console import tell
from megasp.config.options import ExitConfig
from megasp.mpu.failure_channel import FailureChannel
from megasp.mpu.tree import Tree
from megasp.training.job import Job
from megasp.training.launcher import launcher_is_gone, outliving_launcher
from megasp.training.shared_flags import SharedFlags

_SIGNAL, _FILE, _DURATION = "--exit-signal-handler", "--stop-file", "--exit-duration-in-mins"
LAUNCHER = "the loss of torchrun"

_ECHO_SECONDS = 1.0  # For news of the failure that may have caused this rank's.
_GRACE_SECONDS = 3.0  # For a rank to end by itself after another has failed.
_ANSWER_SECONDS = 10.0  # For a rank to answer the news of a failure. One that hangs never does.


@contextmanager
def failing_together(hosts: Tree) -> Iterator[None]:
    """If the body fails on any rank, or a rank dies, all end within seconds and show that first failure."""

    def abandon(failure: str) -> None:
        if not ended.wait(_GRACE_SECONDS):  # It waits for a rank that will never come.
            _leave(failure)

    ended = threading.Event()
    channel = FailureChannel(hosts, abandon)
    try:
        yield
    except BaseException as error:
        if isinstance(error, RuntimeError):  # As backends report a lost peer.
            channel.wait_for_news(_ECHO_SECONDS)
        own = str(error) if isinstance(error, ConfigError | OSError) else traceback.format_exc(-8).rstrip()
        first = channel.tell(f"The first to fail was {channel.name}: {own}")
        if first or isinstance(error, KeyboardInterrupt) or channel.failure.endswith(own):
            raise
        raise ConfigError(channel.failure) from None
    finally:
        ended.set()
        channel.tell("")
        if not channel.close(_ANSWER_SECONDS if channel.failure else None):
            _leave(channel.failure)


def _leave(failure: str) -> None:
    """End the process, though a thread is stuck."""
    tell("error", failure)
    os._exit(1)


@contextmanager
def stop_requests(config: ExitConfig, started: float) -> Iterator[dict[str, Callable[[], object]]]:
    """Give the questions for a `SharedFlags` that the flags ask for. Each is named after its flag."""
    number = signal.Signals[config.exit_signal or "SIGTERM"]
    signals: list[int] = []  # No Event, whose lock a second signal could find taken.
    questions: dict[str, Callable[[], object]] = {}
    if config.exit_signal_handler:
        questions[_SIGNAL] = lambda: signals
        handler = signal.signal(number, lambda caught, _: signals.append(caught))
    # One rank of each node looks, which spares a shared disk and finds a file on a local one.
    path = config.stop_file if os.environ.get("LOCAL_RANK", "0") == "0" else None
    if config.stop_file:
        questions[_FILE] = lambda: path and os.path.isfile(path)  # noqa: PTH113 (Path raises if the disk fails.)
    if minutes := config.exit_duration_in_mins:
        questions[_DURATION] = lambda: time.monotonic() - started >= 60 * minutes
    try:
        yield questions
        if path:
            _remove_stop_file(path)
    finally:
        if config.exit_signal_handler:
            signal.signal(number, handler)


def _remove_stop_file(path: Path) -> None:
    """It has been obeyed, and must not stop the next run too."""
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        warnings.warn(f"Cannot remove --stop-file {path} ({error.strerror}). It will stop the next run.", stacklevel=1)


@contextmanager
def saving_without_launcher(job: Job, shared_flags: SharedFlags) -> Iterator[None]:
    """In a run that saves, the loss of any node's torchrun is a stop request, not the end of its ranks."""
    if not job.options.checkpoint.save:
        yield
        return
    shared_flags.questions[LAUNCHER] = launcher_is_gone
    with outliving_launcher():
        yield


def stop_request(carried: frozenset[str]) -> str | None:
    """Which of a poll's `carried` questions asks the run to stop, if any does."""
    return next((name for name in (_SIGNAL, _FILE, _DURATION, LAUNCHER) if name in carried), None)
