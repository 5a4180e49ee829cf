"""The seam between the model and whatever computes its regions. It is chosen once, at start-up."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch

from megasp.config._device import AttentionBackend
from megasp.kernels import _attention, _by_hand, _regions

Region = TypeVar("Region", bound=Callable[..., Any])


class Kernels:
    def __init__(self, compiled: bool = False, backend: AttentionBackend = "auto") -> None:
        def region(definition: Region, by_hand: Region | None = None) -> Region:
            if compiled:
                return cast(Region, torch.compile(definition, fullgraph=True, dynamic=False))
            return by_hand or definition

        self.norm = region(_regions.norm, _by_hand.norm)
        self.residual = region(_regions.residual)
        self.residual_norm = region(_regions.residual_norm, _by_hand.residual_norm)
        self.split_heads = region(_regions.split_heads, _by_hand.split_heads)
        self.swiglu = region(_regions.swiglu, _by_hand.swiglu)
        self.softmax = region(_regions.softmax)
        self.attention = partial(_attention.attention, backend=backend)
