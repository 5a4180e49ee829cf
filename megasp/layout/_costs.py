"""What a chunk of the model costs the busiest rank of a stage, for one micro-batch. Links count as free."""

from dataclasses import dataclass
from typing import NamedTuple

from megasp.config._model import ModelConfig
from megasp.layout._stages import Chunk, Layout, Stage


class Cost(NamedTuple):
    """Times in multiplications, each at least 1, and memory in bytes."""

    forward: int
    backward: int  # The input's gradient.
    weights: int
    saved: int = 1  # From the forward pass to the backward pass.
    put_off: int = 1  # From there to the weight gradients, if they come later.


@dataclass(frozen=True)
class Workload:
    model: ModelConfig
    seq_length: int
    samples: int  # In a micro-batch.
    element_bytes: int = 4

    @property
    def linears(self) -> int:
        """A layer's weights, and so its multiplications for each token."""
        return self.model.hidden_size * sum(self._widths)

    @property
    def attention(self) -> int:
        """A token meets the keys that it sees twice: for the scores, and for the sum."""
        reach = self.seq_length if self.model.window is None else min(self.model.window + 1, self.seq_length)
        pairs = reach * (2 * self.seq_length - reach + 1) // 2
        return 2 * pairs * self.model.num_attention_heads * self.model.kv_channels // self.seq_length

    @property
    def head(self) -> int:
        return self.model.hidden_size * self.model.vocab_size

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, without anything that is computed twice."""
        return 6 * (self.model.num_layers * (self.linears + self.attention) + self.head)

    def costs(self, layout: Layout) -> list[Cost]:
        return [self._cost(layout.stages[chunk.stage], chunk) for chunk in layout.chunks]

    def state_bytes(self, stage: Stage) -> int:
        """Weights, gradients, masters and moments, without norms and biases."""
        tables = max(stage.first, stage.last) if self.model.tied else stage.first + stage.last
        weights = (len(stage.layers) * self.linears + tables * self.head) // stage.tp
        return weights * (self.element_bytes + 4) + weights * (8 if self.element_bytes == 4 else 12) // stage.copies

    @property
    def _widths(self) -> tuple[int, int]:
        """Features between the linears, in attention and in the MLP."""
        model = self.model
        heads = 2 * model.num_attention_heads + 2 * model.num_query_groups
        return heads * model.kv_channels, (2 + model.swiglu) * model.ffn_hidden_size

    def _cost(self, stage: Stage, chunk: Chunk) -> Cost:
        tokens = len(stage.samples(self.samples)[0]) * -(-self.seq_length // stage.cp)
        layers, hidden = len(chunk.layers), self.model.hidden_size
        again = sum(map(len, stage.recompute.replayed(chunk.layers)))
        forward = layers * (self.linears + self.attention) + chunk.last * 3 * self.head  # With the head's gradients.
        backward = layers * (self.linears + 5 * self.attention // 2) + again * (self.linears + self.attention)
        stream, inner = hidden / (stage.tp if stage.sequence_parallel else 1), sum(self._widths) / stage.tp
        layer = 4 * stream + inner
        if stage.recompute.kind == "selective":
            layer -= 2 * stream + self.model.ffn_hidden_size / stage.tp
        saved = (layers - again) * layer + (len(stage.recompute.replayed(chunk.layers)) + 1) * stream
        times = (max(1, tokens * work // stage.tp) for work in (forward, backward, layers * self.linears))
        memory = (round(tokens * size * self.element_bytes) for size in (saved, layers * (4 * hidden + inner)))
        return Cost(*times, *memory)
