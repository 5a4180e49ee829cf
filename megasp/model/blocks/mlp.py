"""The MLP, plain or gated. TP ranks shard its width."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from megasp.layout.block_costs import BlockCost, RankShape
from megasp.layout.specs import GEMM_ALIGNMENT, BlockSpec, ParamSpec, Sharding
from megasp.model.context import BuildContext, ForwardContext

Activation = Literal["silu", "gelu", "gelu_tanh"]
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class MLPSpec(BlockSpec):
    """down(activation(up(x))) or, if `gated`, down(activation(gate(x)) * up(x))."""

    hidden_size: int
    ffn_size: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False

    @property
    def columns(self) -> Sharding:
        return Sharding("MLP columns", self.ffn_size, alignment=GEMM_ALIGNMENT)

    def params(self) -> list[ParamSpec]:
        inputs = ("gate", "up") if self.gated else ("up",)
        shape = (self.ffn_size, self.hidden_size)
        fused = "_".join(inputs)
        params = [
            ParamSpec(f"{name}.weight", shape, "normal", self.columns, fused_into=f"{fused}.weight") for name in inputs
        ]
        if self.bias:
            params += [
                ParamSpec(f"{name}.bias", shape[:1], "zeros", self.columns, fused_into=f"{fused}.bias")
                for name in inputs
            ]
        params.append(ParamSpec("down.weight", shape[::-1], "residual", self.columns, axis=1))
        if self.bias:
            params.append(ParamSpec("down.bias", (self.hidden_size,), "zeros"))
        return params

    def cost(self, rank: RankShape) -> BlockCost:
        activated = rank.num_tokens * len(self.columns.indices(rank.stage, rank.tp_rank))
        return super().cost(rank) + BlockCost(recomputable=activated)

    def build(self, context: BuildContext) -> "MLP":
        return MLP(self, context)


class MLP(nn.Module):
    def __init__(self, spec: MLPSpec, context: BuildContext) -> None:
        super().__init__()
        self.fc1 = context.column_linear("gate_up" if spec.gated else "up")
        self.down = context.row_linear("down", add_bias=False)
        self.output_bias = self.down.bias
        self._activation = _ACTIVATIONS[spec.activation]
        if spec.gated and spec.activation == "silu":
            self._activation = context.kernels.swiglu
        elif spec.gated:
            self._activation = partial(context.kernels.fuse(_geglu), tanh=spec.activation == "gelu_tanh")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        x = self.fc1(x, context)  # [s, b, ffn/t]
        return self.down(context.recomputable(self._activation, x), context)  # [s/t, b, h]


def _geglu(x: Tensor, tanh: bool) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh" if tanh else "none") * up
