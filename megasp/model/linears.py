"""`megasp.mpu`'s parallel linears as blocks use them: on the engine's parameters, and with selective recomputation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from megasp.kernels.gemm import LinearGemms
from megasp.layout.stages import Stage
from megasp.mpu.group import Group
from megasp.mpu.layers import ColumnParallelLinear, RowParallelLinear

if TYPE_CHECKING:
    from megasp.model.context import ForwardContext

_SAVE_AS_USUAL = nullcontext()


def mark_recomputable(x: Tensor, recompute: Callable[[], Tensor]) -> None:
    """A linear whose input is `x` will save `recompute` in its place."""
    x.recompute = recompute  # type: ignore[attr-defined]


def _saving(x: Tensor) -> AbstractContextManager[Any]:
    """For a call that saves only `x`."""
    recompute = getattr(x, "recompute", None)
    if recompute is None:
        return _SAVE_AS_USUAL
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.no_grad()(lambda _: recompute()))


class ColumnLinear(ColumnParallelLinear):
    """[s/t, b, inputs] -> [s, b, outputs/t]"""

    def __init__(
        self,
        weight: nn.Parameter,
        bias: nn.Parameter | None,
        shard_sizes: Sequence[int],
        group: Group,
        stage: Stage,
        gemms: LinearGemms,
    ) -> None:
        super().__init__(
            weight.shape[1],
            sum(shard_sizes),
            sequence_parallel=stage.sequence_parallel,
            group=group,
            shard_sizes=shard_sizes,
            device="meta",
        )
        self.weight, self.bias = weight, bias
        self._gemms, self._saves_cast = gemms, stage.recompute.kind != "selective"

    def forward(self, x: Tensor, context: "ForwardContext") -> Tensor:  # type: ignore[override]
        with _saving(x):
            return super().forward(x, context.sp_ranges)


class RowLinear(RowParallelLinear):
    """[s, b, inputs/t] -> [s/t, b, outputs]"""

    def __init__(
        self,
        weight: nn.Parameter,
        bias: nn.Parameter | None,
        shard_sizes: Sequence[int],
        group: Group,
        stage: Stage,
        gemms: LinearGemms,
        add_bias: bool,
    ) -> None:
        super().__init__(
            sum(shard_sizes),
            weight.shape[0],
            skip_bias_add=True,  # The base class would all-reduce its gradient, which the engine does once a step.
            sequence_parallel=stage.sequence_parallel,
            group=group,
            shard_sizes=shard_sizes,
            device="meta",
        )
        self.weight, self.bias = weight, bias
        self._gemms, self._saves_cast = gemms, stage.recompute.kind != "selective"
        self._adds_bias = add_bias

    def forward(self, x: Tensor, context: "ForwardContext") -> Tensor:  # type: ignore[override]
        with _saving(x):
            y = super().forward(x, context.sp_ranges)
        return y + self.bias if self._adds_bias and self.bias is not None else y
