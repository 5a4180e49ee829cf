"""One fused AdamW update of many tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megasp.config.optimizer import OptimizerConfig


class Update(NamedTuple):
    number: int  # From 1.
    lr: float
    weight_decay: float
    config: OptimizerConfig
    scale: Tensor  # The gradients are multiplied by it, in place.
    skip: Tensor  # If true, weights and moments stay as they are.


# Takes four parallel lists: gradients, masters, first moments and second moments.
AdamKernel = Callable[[list[list[Tensor]], Update], None]


def adamw(tensors: list[list[Tensor]], update: Update) -> None:
    (grads, masters, first, second), config = tensors, update.config
    torch._foreach_mul_(grads, update.scale.to(grads[0].dtype))
    numbers = [update.scale.new_full((), update.number, dtype=torch.float32)] * len(grads)
    torch._fused_adamw_(
        masters, grads, first, second, [], numbers,
        lr=update.lr, beta1=config.adam_beta1, beta2=config.adam_beta2, eps=config.adam_eps,
        weight_decay=update.weight_decay, amsgrad=False, maximize=False, found_inf=update.skip.float(),
    )  # fmt: skip
