"""The seam between the model and whatever computes its regions. It is chosen once, at start-up."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from megasp.kernels import _attention, _regions

Region = TypeVar("Region", bound=Callable[..., Any])


class Kernels:
    def __init__(self, compiled: bool = False) -> None:
        def region(function: Region) -> Region:
            return cast(Region, torch.compile(function, fullgraph=True, dynamic=False)) if compiled else function

        self.norm = region(_regions.norm)
        self.residual = region(_regions.residual)
        self.residual_norm = region(_regions.residual_norm)
        self.split_heads = region(_regions.split_heads)
        self.swiglu = region(_regions.swiglu)
        self.softmax = region(_regions.softmax)
        self.attention = _attention.causal_attention
