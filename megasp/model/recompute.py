"""Trading time for the memory of saved activations."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def remade_by(make: Callable[[], Tensor], selective: bool) -> AbstractContextManager[Any]:
    """If `selective`, the linear called inside saves `make` in place of its input.

    `make` is a norm or an activation, whose own input is saved anyway. Attention needs no such help: it never saves
    its scores.
    """
    if not selective:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.no_grad()(lambda _: make()))


def replayed(layers: Sequence[Callable[[Tensor, Any], Tensor]], x: Tensor, current: Any, random: bool) -> Tensor:
    """Run `layers`, and save only `x`. `random` says that they draw from torch's generator."""

    def run(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, current)
        return x

    return checkpoint(run, x, use_reentrant=False, preserve_rng_state=random)
