"""What a chunk of the model costs the busiest rank of a stage, for one micro-batch. Links count as free."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from megasp.config.model import ModelConfig
from megasp.layout.loads import Load, loads_of
from megasp.layout.parameters import ties_in_place
from megasp.layout.reserved_memory import usable_bytes
from megasp.layout.stages import Chunk, Layout, Recompute, Stage


class Cost(NamedTuple):
    """Times are at least 1, in multiplications on the fastest device or any other unit. Memory is in bytes."""

    forward: int
    backward: int  # The input's gradient.
    weights: int
    saved: int = 1  # From the forward pass to the backward pass.
    deferred: int = 1  # From there to the weight gradients, if they come later.
    delay: int = 0  # From the end of a pass until its result is on another stage.


@dataclass(frozen=True)
class Workload:
    model: ModelConfig
    seq_length: int
    samples: int  # In a micro-batch.
    element_bytes: int = 4

    @property
    def linears(self) -> int:
        """A layer's weights, and so its multiplications for each token."""
        model = self.model
        heads = 2 * model.num_attention_heads + 2 * model.num_query_groups
        return model.hidden_size * (heads * model.kv_channels + (2 + model.swiglu) * model.ffn_hidden_size)

    @cached_property
    def meetings(self) -> float:
        """Multiplications for an element of a query. It meets the keys that it sees twice: for scores and sum."""
        reach = self.seq_length if self.model.window is None else min(self.model.window + 1, self.seq_length)
        return reach * (2 * self.seq_length - reach + 1) / self.seq_length

    @property
    def attention(self) -> int:
        return round(self.meetings * self.model.num_attention_heads * self.model.kv_channels)

    @property
    def head(self) -> int:
        return self.model.hidden_size * self.model.vocab_size

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, without anything that is computed twice."""
        return 6 * (self.model.num_layers * (self.linears + self.attention) + self.head)

    def loads(self, stage: Stage) -> list[Load]:
        key = replace(stage, index=0, first_rank=0, recompute=Recompute(), chunks=())
        if key not in self._loads:
            self._loads[key] = loads_of(self.model, key, self.seq_length, self.samples, self.element_bytes)
        return self._loads[key]

    @cached_property
    def _loads(self) -> dict[Stage, list[Load]]:
        return {}

    def costs(self, layout: Layout) -> list[Cost]:
        loads = [self.loads(stage) for stage in layout.stages]
        by_load = ([self._cost(layout.stages[c.stage], c, load) for load in loads[c.stage]] for c in layout.chunks)
        return [Cost(*map(max, zip(*costs, strict=True))) for costs in by_load]

    def tables(self, first: bool, last: bool) -> int:
        """The embedding and the output head are one table if they are tied on one stage."""
        return max(first, last) if self.model.tied else first + last

    def tables_of(self, stage: Stage) -> float:
        """The same for a stage, which may hold only a share of the head."""
        head = stage.head.fraction if stage.head and not ties_in_place(self.model, stage) else 0
        return stage.first + head

    def state_bytes(self, stage: Stage) -> int:
        """On the stage's fullest rank."""
        return max(load.state_bytes(self._weights(stage, load)) for load in self.loads(stage))

    def peaks(self, stage: Stage, activations: int) -> list[tuple[int, Load]]:
        """Each load's peak of tensors, in bytes, if the fullest holds `activations`."""
        loads = self.loads(stage)
        most, replayed = max(load.saved_bytes(False) for load in loads), stage.recompute.at_a_time * bool(stage.layers)
        shares = [activations * load.saved_bytes(False) // most for load in loads]
        pairs = zip(loads, shares, strict=True)
        head = stage.head.fraction if stage.head and stage.last else 0
        return [(load.peak_bytes(self._weights(stage, load), own, head, replayed), load) for load, own in pairs]

    def room(self, stage: Stage) -> float:
        """The most activations that the stage's devices can hold, counted as in `peaks`."""
        probe = 2**50  # So many that a peak is the activations plus a constant.
        most = max(load.saved_bytes(False) for load in self.loads(stage))
        return min(
            probe - (peak - usable_bytes(load.device)) * most / load.saved_bytes(False)
            for peak, load in self.peaks(stage, probe)
        )

    def _weights(self, stage: Stage, load: Load) -> int:
        return load.weights(sum(len(chunk.layers) for chunk in stage.chunks), self.tables_of(stage))

    def _cost(self, stage: Stage, chunk: Chunk, load: Load) -> Cost:
        layers, runs = len(chunk.layers), stage.recompute.replayed(chunk.layers)
        again = sum(map(len, runs))
        linears, attention = load.tokens * load.weights(1, 0), load.attended * self.meetings
        head = chunk.head_passes(load.tokens * load.weights(0, 1))
        backward = layers * (linears + 2.5 * attention) + again * (linears + attention)
        times = layers * (linears + attention) + head[0], backward + head[1], layers * linears + head[2]
        saved = (layers - again) * load.saved_bytes(stage.recompute.kind == "selective")
        saved += (len(runs) + 1) * load.stream * load.element_bytes
        deferred = layers * load.tokens * (4 * load.hidden + load.inner) * load.element_bytes
        if chunk.head and not chunk.last:  # It keeps its logits.
            logits = load.tokens * round(chunk.head.fraction * load.vocab)
            saved += (logits + load.stream) * load.element_bytes
            deferred += (logits + load.tokens * load.hidden) * load.element_bytes
        forward, backward, weights = (max(1, round(time / load.device.speed)) for time in times)
        return Cost(forward, backward, weights, saved, deferred)
