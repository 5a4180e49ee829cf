"""Compiles the ops between GEMMs: for each shape where rows have one length, and otherwise once for all lengths."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

Op = TypeVar("Op", bound=Callable[..., Any])

# Compilations of one op in a process. Training, validation, recomputation and each further model have their own.
_VARIANTS = 64
# Inductor takes that kernel for a norm's backward pass only from 4,096 rows on, so a short row would compile again.
_FOR_ANY_LENGTH: dict[str, Any] = {"triton.mix_order_reduction": False}


def compiled_op(definition: Op, sizes_vary: bool, lengths_vary: Callable[[], bool]) -> Op:
    """Compile `definition` as one graph.

    With `sizes_vary`, it is compiled for any size once it has met two. While `lengths_vary()` holds, the first axis of
    each argument is taken to vary from the first call on, so that a length that comes late compiles nothing.
    """
    for_one_length = torch.compile(definition, fullgraph=True, dynamic=None if sizes_vary else False)
    for_any_length = torch.compile(definition, fullgraph=True, dynamic=None, options=_FOR_ANY_LENGTH)
    config = torch._dynamo.config

    @wraps(definition)
    def run(*arguments: Any, **options: Any) -> Any:
        # At each call, because the setting is a thread's own, and a GPU recomputes in autograd's thread.
        if config.recompile_limit < _VARIANTS:
            config.recompile_limit = _VARIANTS
        if not lengths_vary():
            return for_one_length(*arguments, **options)
        if isinstance(arguments[0], Tensor) and arguments[0].shape[:1] in ((0,), (1,)):
            return definition(*arguments, **options)  # Dynamo would compile these two lengths apart.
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
