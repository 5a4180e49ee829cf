"""A block of your own: SwiGLU whose gate has a learned slope for each channel, and a loss that keeps its output small.

    torchrun --nproc-per-node 3 pretrain_gpt.py --spec examples.custom_block spec FLAGS

The spec declares the parameters and how TP ranks shard them. From that alone, megasp initialises, reduces, saves and
reshards them, and works out the block's time and memory for the planner.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megasp.model import BlockSpec, BuildContext, ForwardContext, ModelConfig, ModelSpec, ParamSpec, Sharding, gpt_spec


@dataclass(frozen=True)
class SlopedMLPSpec(BlockSpec):
    hidden_size: int
    ffn_size: int
    loss_terms = ("output_penalty",)
    row_kind = "trees"  # It treats each token alone, so sequences may share a row and their prefixes.

    def params(self) -> list[ParamSpec]:
        channels = Sharding("MLP channels", self.ffn_size)
        shape = (self.ffn_size, self.hidden_size)
        return [
            ParamSpec("gate.weight", shape, sharding=channels, fused_into="gate_up.weight"),
            ParamSpec("up.weight", shape, sharding=channels, fused_into="gate_up.weight"),
            ParamSpec("slope", (self.ffn_size,), init="ones", sharding=channels),
            ParamSpec("down.weight", shape[::-1], init="residual", sharding=channels, axis=1),
        ]

    def build(self, context: BuildContext) -> nn.Module:
        return SlopedMLP(context)


class SlopedMLP(nn.Module):
    def __init__(self, context: BuildContext) -> None:
        super().__init__()
        self.gate_up = context.column_linear("gate_up")
        self.slope = context.parameter("slope")  # This rank's channels.
        self.down = context.row_linear("down")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        gate, up = self.gate_up(x, context).chunk(2, dim=-1)  # [tokens, samples, this rank's channels]
        y = self.down(gate * torch.sigmoid(self.slope * gate) * up, context)
        context.add_loss("output_penalty", 0.01 * y.square().mean(-1))
        return y


def spec(config: ModelConfig) -> ModelSpec:
    """The model that the flags describe, with the new block in place of each MLP."""
    model = gpt_spec(config)
    mlp = SlopedMLPSpec(config.hidden_size, config.ffn_hidden_size)
    return model.with_block("mlp", mlp)
