"""Reading pickles as plain data. Nothing that a pickle names is imported or called."""

import io
import pickle
from typing import Any


class Record:
    """What a pickle asked for: the call `name(*args)`, and the state and items that it then gave the result."""

    name = ""
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> "Record":  # Not __init__, which pickles skip for most objects.
        record = super().__new__(cls)
        record.args, record.state, record.entries = args, {}, {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, _: Any) -> None:
        """The items of list-like objects are dropped."""

    def __call__(self, *args: Any) -> "Record":
        return Record(*args)

    def __repr__(self) -> str:
        return f"a {self.name}"


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Record]:
        return type("Record", (Record,), {"name": f"{module}.{name}"})  # A new class, since a pickle may alter it.

    def persistent_load(self, reference: Any) -> Any:
        return reference


def read_pickle(content: bytes) -> Any:
    """Numbers, strings and built-in containers come back as they are, and any other object as a `Record`."""
    return _Reader(io.BytesIO(content)).load()


def items_of(value: Any) -> dict[Any, Any]:
    """The items of a dict or an OrderedDict."""
    return value.entries if isinstance(value, Record) else value
