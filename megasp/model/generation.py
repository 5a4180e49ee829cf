"""Sampling tokens from a whole model in one process."""

from collections.abc import Iterator, Sequence

import torch
from pydantic import Field
from torch import Tensor

from megasp.config.base import ConfigError, Section
from megasp.config.layout_file import StageSpec
from megasp.config.model import ModelConfig
from megasp.config.parallel import ParallelConfig
from megasp.kernels.provider import Kernels
from megasp.layout.boxes import whole
from megasp.layout.parameters import model_weights
from megasp.layout.resolve import resolve_ranks, with_layers
from megasp.model.decoder import Batch, Decoder
from megasp.model.init import WeightSource
from megasp.model.layer import BuildContext, KVCache
from megasp.mpu.group import Group


class SamplingConfig(Section):
    """Sampling"""

    max_new_tokens: int = Field(default=100, gt=0, description="most tokens to add")
    temperature: float = Field(default=1.0, ge=0, description="0 always takes the likeliest token")
    top_k: int = Field(default=0, ge=0, description="sample among this many tokens; 0 for all")
    top_p: float = Field(default=1.0, gt=0, le=1, description="sample among this much probability")
    seed: int = Field(default=1234, ge=0, lt=2**32, description="for the sampling")


def whole_decoder(model: ModelConfig, source: WeightSource, device: torch.device, dtype: torch.dtype) -> Decoder:
    (stage,) = with_layers(resolve_ranks([StageSpec()], 1, ParallelConfig()), [0], [model.num_layers]).stages
    decoder = Decoder(BuildContext(model, stage, Group(), Group(), device, Kernels(), seed=0))
    weights = model_weights(model).values()

    def read(parameter: str, _: torch.Size) -> Tensor:
        return torch.cat([source(w.name, whole(w.shape)) for w in weights if w.parameter == parameter]).to(
            device, dtype
        )

    decoder.bind(read)
    return decoder.eval().requires_grad_(False)


def generate(decoder: Decoder, prompt: Sequence[int], config: SamplingConfig, vocab_size: int) -> Iterator[int]:
    """Yield ids below `vocab_size`, until there are enough or the model has no more positions."""
    generator = torch.Generator().manual_seed(config.seed)
    cache = KVCache(min(len(prompt) + config.max_new_tokens - 1, decoder.plan.model.max_position_embeddings))
    fresh = list(prompt)
    while cache.length + len(fresh) <= cache.capacity:
        ids = torch.tensor(fresh, device=decoder.plan.device).unsqueeze(1)
        positions = torch.arange(cache.length, cache.length + len(ids), device=ids.device).unsqueeze(1)
        logits = decoder.logits(decoder(None, Batch(ids, ids, positions, len(ids)), cache)[-1:], 1)
        fresh = [_sample(logits[0, 0, :vocab_size].double().cpu(), config, generator)]
        yield fresh[0]


def _sample(logits: Tensor, config: SamplingConfig, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise ConfigError("The model's logits are not finite, so its training has diverged. Load an earlier save.")
    if not config.temperature:
        return int(logits.argmax())
    best, ids = logits.topk(min(config.top_k or len(logits), len(logits)))
    probabilities = (best / config.temperature).softmax(0)
    probabilities[probabilities.cumsum(0) - probabilities >= config.top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
