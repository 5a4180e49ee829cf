"""Initial weights."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from megasp.config.model import ModelConfig
from megasp.kernels.rng import normal_box
from megasp.layout.boxes import Box, shape_of
from megasp.layout.parameters import model_weights

# Gives any box of any logical weight. Initialisation is one source, and each checkpoint is another.
WeightSource = Callable[[str, Box], Tensor]


def initial_weights(model: ModelConfig, seed: int) -> WeightSource:
    weights = model_weights(model)

    def read(name: str, box: Box) -> Tensor:
        weight = weights[name]
        if weight.init in ("ones", "zeros"):
            return torch.full(shape_of(box), float(weight.init == "ones"))
        depth = math.sqrt(2 * model.num_layers) if weight.init == "residual" else 1
        return normal_box(seed, name, weight.shape, box).mul_(model.init_method_std / depth)

    return read
