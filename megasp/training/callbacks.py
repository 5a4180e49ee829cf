"""A user's callbacks."""

from collections.abc import Iterable
from copy import copy
from typing import Any

from megasp.config.base import did_you_mean
from megasp.errors import ConfigError

_EVENTS = ("on_step", "on_evaluation", "on_save")


class Callbacks:
    def __init__(self, trainer: object, callbacks: Iterable[Any]) -> None:
        if not isinstance(callbacks, Iterable):
            raise ConfigError(f"callbacks is a {type(callbacks).__name__}. Put it in a list.")
        self._trainer, self._callbacks = trainer, list(callbacks)
        for callback in self._callbacks:
            _check(callback)

    def call(self, event: str, argument: Any) -> None:
        for callback in self._callbacks:
            if method := getattr(callback, event, None):
                method(self._trainer, copy(argument))


def _check(callback: Any) -> None:
    """A method with a wrong name would never be called."""
    if isinstance(callback, type):
        raise ConfigError(f"The callback {callback.__name__} is a class. Give an instance: {callback.__name__}().")
    kind, events = type(callback).__name__, ", ".join(_EVENTS)
    for name in dir(callback):
        if name.startswith("on_") and name not in _EVENTS and callable(getattr(callback, name)):
            raise ConfigError(
                f"The callback {kind} has {name}, but the events are {events}.{did_you_mean(name, _EVENTS)}"
            )
    if not any(hasattr(callback, event) for event in _EVENTS):
        raise ConfigError(f"The callback {kind} would never be called. Give it one of the methods {events}.")
