"""Compiles the ops between GEMMs: for each shape where rows have one length, and otherwise once for all lengths."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

Op = TypeVar("Op", bound=Callable[..., Any])

# Compilations of one op in a process. Training, validation, recomputation and each further model have their own.
_VARIANTS = 64


def compiled_op(definition: Op, sizes_vary: bool, lengths_vary: Callable[[], bool]) -> Op:
    """Compile `definition` as one graph.

    With `sizes_vary`, it is compiled for any size once it has met two. While `lengths_vary()` holds, the first axis of
    each argument is taken to vary from the first call on, so that a length that comes late compiles nothing.
    """
    for_one_length = torch.compile(definition, fullgraph=True, dynamic=None if sizes_vary else False)
    for_any_length = torch.compile(definition, fullgraph=True, dynamic=None)
    config = torch._dynamo.config

    @wraps(definition)
    def run(*arguments: Any, **options: Any) -> Any:
        # At each call, because the setting is a thread's own, and a GPU recomputes in autograd's thread.
        if config.recompile_limit < _VARIANTS:
            config.recompile_limit = _VARIANTS
        if not lengths_vary():
            return for_one_length(*arguments, **options)
        _mark_first_axes((*arguments, *options.values()))
        return for_any_length(*arguments, **options)

    return cast(Op, run)


def _mark_first_axes(values: Iterable[Any]) -> None:
    """Ask for a symbolic first axis. One that must equal a weight's axis is made constant again by the compiler."""
    for value in values:
        if isinstance(value, tuple):
            _mark_first_axes(value)
        elif isinstance(value, Tensor) and value.ndim and not isinstance(value, nn.Parameter):
            torch._dynamo.maybe_mark_dynamic(value, 0)
