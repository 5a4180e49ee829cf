"""Ending a command that has workers or drafts to remove first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """SIGTERM and SIGHUP raise `SystemExit` in the body, with the status that a shell gives a killed command."""

    def stop(number: int, _: FrameType | None) -> None:
        for other in fatal:  # A second signal must not cut the clean-up short.
            signal.signal(other, signal.SIG_IGN)
        raise SystemExit(128 + number)

    fatal = []
    if threading.current_thread() is threading.main_thread():  # No other may set handlers.
        fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
