"""Samples tokens from a whole model in one process."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from megasp.config.base import Section
from megasp.config.model import ModelConfig
from megasp.errors import ConfigError
from megasp.layout.boxes import WeightSource
from megasp.layout.specs import ModelSpec
from megasp.model.context import KVCache
from megasp.model.decoder import StageBase
from megasp.model.one_process import build_whole_model
from megasp.pipeline.stage import Batch
from megasp.registry import model_spec


class SamplingConfig(Section):
    """Sampling"""

    max_new_tokens: int = Field(default=100, gt=0, description="most tokens to add")
    temperature: float = Field(default=1.0, ge=0, description="0 always takes the likeliest token")
    top_k: int = Field(default=0, ge=0, description="sample among this many tokens; 0 for all")
    top_p: float = Field(default=1.0, gt=0, le=1, description="sample among this much probability")
    seed: int = Field(default=1234, ge=0, lt=2**32, description="for the sampling")


class Sampler:
    """A model that is loaded for generation. A `spec` replaces that of `config`, to keep its weights quantized."""

    def __init__(
        self,
        config: ModelConfig,
        source: WeightSource,
        device: torch.device,
        dtype: torch.dtype,
        spec: ModelSpec | None = None,
    ) -> None:
        self._config = config
        self.module: StageBase = build_whole_model(spec or model_spec(config), source, device, dtype).eval()

    def logits(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        """Return the logits [s, b, vocabulary] of `ids`.

        With a `cache`, the ids follow those in it, and only the last is scored.
        """
        first = cache.length if cache else 0
        positions = torch.arange(first, first + len(ids), device=ids.device).unsqueeze(1)
        batch = Batch(ids, ids, positions, len(ids))
        (chunk,) = self.module.context.stage.chunks
        with torch.no_grad():
            x = self.module(chunk, None, batch, cache).activation
        if cache:
            cache.length += len(ids)
        return self.module.output_layer_shard(len(ids)).logits(x[-1:] if cache else x)

    def generate(self, prompt: Sequence[int], sampling: SamplingConfig, vocab_size: int) -> Iterator[int]:
        """Yield ids below `vocab_size`, until there are enough or the model has no more positions."""
        generator = torch.Generator().manual_seed(sampling.seed)
        capacity = min(len(prompt) + sampling.max_new_tokens - 1, self._config.max_position_embeddings)
        next_logits, ids = self._incremental(capacity), list(prompt)
        while len(ids) <= capacity:
            ids.append(_sample(next_logits(ids)[:vocab_size].double().cpu(), sampling, generator))
            yield ids[-1]

    def _incremental(self, capacity: int) -> Callable[[list[int]], Tensor]:
        """Return a function from a text that grows to the logits of its next token."""
        config, cache = self._config, KVCache(capacity)

        def next_logits(ids: list[int]) -> Tensor:
            nonlocal cache
            outgrown = config.rope_scaling == "longrope" and len(ids) == config.rope_original_context + 1
            # The cached keys were rotated by the short factors. And a user's block may mix tokens with no cache.
            if outgrown or config.spec or not cache.layers:  # A `transformers` model may leave it empty.
                cache = replace(cache, length=0, layers={})
            fresh = torch.tensor(ids[cache.length :], device=self.module.context.device)
            return self.logits(fresh.unsqueeze(1), cache)[-1, 0]

        return next_logits


def _sample(logits: Tensor, config: SamplingConfig, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise ConfigError("The model's logits are not finite, so its training has diverged. Load an earlier save.")
    if not config.temperature:
        return int(logits.argmax())
    best, ids = logits.topk(min(config.top_k or len(logits), len(logits)))
    probabilities = (best / config.temperature).softmax(0)
    probabilities[probabilities.cumsum(0) - probabilities >= config.top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
