"""Gives a checkpoint another number of rows in its embedding and its head."""

from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from megasp.checkpoint.checkpoint import Checkpoint
from megasp.checkpoint.streams import mean_row
from megasp.config.model import ModelConfig
from megasp.errors import ConfigError
from megasp.layout.boxes import Box, whole, within
from megasp.model.blocks.per_layer_inputs import TABLE as PER_LAYER_TABLE
from megasp.model.gpt import gpt_spec
from megasp.registry import model_spec
from megasp.transformers_model.library import map_settings


def with_vocabulary(checkpoint: Checkpoint, rows: int) -> Checkpoint:
    """Return the weights of `checkpoint` with so many `rows`. A new row starts at the mean of the old ones.

    So a new token's logit is the mean logit, which leaves the model's predictions nearly as they were.
    """
    old_rows, old_shapes, source = checkpoint.model.vocab_size, checkpoint.shapes, checkpoint.sources["weight"]
    model = _resized(checkpoint.model, rows)
    spec = gpt_spec(model) if model.spec else model_spec(model)  # A user's function may not have been named yet.
    names = {
        spec.embedding_name,
        PER_LAYER_TABLE,
        *(param.name for param in spec.head_params(range(rows))),
    } & old_shapes.keys()

    mean_of = cache(partial(mean_row, source))

    def read(name: str, box: Box) -> Tensor:
        if name not in names or box[0].stop <= old_rows:
            return source(name, box)
        new_rows = range(max(box[0].start, old_rows), box[0].stop)
        old = source(name, (range(min(box[0].start, old_rows - 1), old_rows), *box[1:]))
        mean = mean_of(name, old_shapes[name])[within(box[1:], whole(old_shapes[name][1:]))].to(old.dtype)
        return torch.cat([old[: len(box[0]) - len(new_rows)], mean.expand(len(new_rows), *mean.shape)])

    shapes = old_shapes | {name: (rows, *old_shapes[name][1:]) for name in names}
    altered = checkpoint.altered | names
    return replace(checkpoint, model=model, sources={"weight": read}, stored_shapes=shapes, altered=altered)


def _resized(model: ModelConfig, rows: int) -> ModelConfig:
    if model.transformers_config is None:
        return model.model_copy(update={"vocab_size": rows})
    settings = map_settings(model.transformers_config, lambda key, value: rows if key == "vocab_size" else value)
    if settings == model.transformers_config:
        raise ConfigError(f"The model's config has no vocab_size to raise to {rows}. Resize it in transformers.")
    return model.model_copy(update={"vocab_size": rows, "transformers_config": settings})
