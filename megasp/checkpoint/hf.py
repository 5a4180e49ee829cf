"""Hugging Face folders in and out, a tensor at a time."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from megasp.checkpoint.checkpoint import Checkpoint
from megasp.checkpoint.files import TensorFiles, write_bytes
from megasp.checkpoint.hf_config import import_config
from megasp.checkpoint.hf_metadata import export_metadata
from megasp.checkpoint.streams import Stream, head_is_embedding, slabs, type_of, write_safetensors
from megasp.config.base import ConfigError, read_json
from megasp.config.model import ModelConfig
from megasp.data.hub import SHARD_INDEX, SINGLE_FILE, weight_files
from megasp.data.tokenizer_files import CONFIG, GENERATION_CONFIG, Origin, json_bytes, settings_in
from megasp.data.tokenizers import Tokenizer, folder_tokenizer
from megasp.layout.boxes import Box, shape_of, whole
from megasp.layout.parameters import EMBEDDING, Weight, model_weights
from megasp.model.init import WeightSource

WEIGHT_FILES = (SINGLE_FILE, SHARD_INDEX)
_HEAD = "lm_head.weight"
_SHARD_BYTES = 2 * 10**9
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.(inv_freq|cos_cached|sin_cached))")

# Our module -> (GPT-2's, Llama's).
_MODULES = {
    "embedding": ("transformer.wte", "model.embed_tokens"),
    "positions": ("transformer.wpe", ""),
    "layers": ("transformer.h", "model.layers"),
    "attention_norm": ("ln_1", "input_layernorm"),
    "attention.q": ("attn.c_attn", "self_attn.q_proj"),
    "attention.k": ("attn.c_attn", "self_attn.k_proj"),
    "attention.v": ("attn.c_attn", "self_attn.v_proj"),
    "attention.q_norm": ("", "self_attn.q_norm"),
    "attention.k_norm": ("", "self_attn.k_norm"),
    "attention.proj": ("attn.c_proj", "self_attn.o_proj"),
    "mlp_norm": ("ln_2", "post_attention_layernorm"),
    "mlp.gate": ("", "mlp.gate_proj"),
    "mlp.up": ("mlp.c_fc", "mlp.up_proj"),
    "mlp.down": ("mlp.c_proj", "mlp.down_proj"),
    "final_norm": ("transformer.ln_f", "model.norm"),
    "head": ("lm_head", "lm_head"),
}


class _Stack(NamedTuple):
    """One of their tensors: the rows of our `weights` in order, transposed for GPT-2's Conv1D."""

    weights: list[Weight]
    transposed: bool

    @property
    def shape(self) -> list[int]:
        shape = [sum(weight.shape[0] for weight in self.weights), *self.weights[0].shape[1:]]
        return shape[::-1] if self.transposed else shape


def _stacks(model: ModelConfig, family: str) -> dict[str, _Stack]:
    column, stacks = int(family != "gpt2"), defaultdict(list)
    for name, weight in model_weights(model).items():
        module, _, kind = name.rpartition(".")
        path = module.split(".", 2)  # As in layers, 3, attention.q.
        theirs = [part if part.isdecimal() else _MODULES[part][column] for part in path]
        stacks[".".join([*theirs, kind])].append(weight)
    return {name: _Stack(weights, name.startswith("transformer.h.")) for name, weights in stacks.items()}


def open_hf(folder: Path) -> Checkpoint:
    config = read_json(folder / CONFIG)
    model, family = import_config(config, folder / CONFIG), config["model_type"]
    names, files = weight_files(folder), TensorFiles(folder)
    if names == [SINGLE_FILE] and not (folder / SINGLE_FILE).is_file():
        raise ConfigError(
            f"{folder} has no {SINGLE_FILE}, and megasp does not unpickle .bin files. Load the model in "
            "transformers and call save_pretrained, which writes safetensors."
        )
    file_of = {key: name for name in names for key in files.open(name).keys()}  # noqa: SIM118
    untied = model.model_copy(update={"untie_embeddings_and_output_weights": True})
    stacks = _stacks(untied if _HEAD in file_of else model, family)
    places: dict[str, tuple[str, int, bool]] = {}  # Our name -> their key, our first row in it, transposed.
    for name, stack in stacks.items():
        keys = [name, name.split(".", 1)[1]]  # A base model's file has no prefix.
        if model.tied and stack.weights[0].name == EMBEDDING:  # Either of two tied names may be the stored one.
            keys.append(_HEAD)
        key = next((key for key in keys if key in file_of), name)
        shape = files.open(file_of[key]).get_slice(key).get_shape() if key in file_of else None
        if shape != stack.shape:
            found = "lack it" if shape is None else f"have {shape}"
            raise ConfigError(
                f"{folder / CONFIG} implies {name} of shape {stack.shape}, but the weights {found}. "
                + ("If they are tied, set tie_word_embeddings. Otherwise use" if name == _HEAD else "Use")
                + " the config.json that was saved with them."
            )
        first = 0
        for weight in stack.weights:
            places[weight.name], first = (key, first, stack.transposed), first + weight.shape[0]

    def read(name: str, box: Box) -> Tensor:
        key, first, transposed = places[name]
        slices = (slice(first + box[0].start, first + box[0].stop), *(slice(a.start, a.stop) for a in box[1:]))
        return files.read(file_of[key], key, slices[::-1]).t() if transposed else files.read(file_of[key], key, slices)

    used = {key for key, _, _ in places.values()}
    if unused := {key for key in file_of if not _BUFFERS.fullmatch(key)} - used:
        raise ConfigError(
            f"{folder} holds {min(unused)}, for which its config.json has no place. "
            "Use the config.json that was saved with the weights."
        )
    stored_twice = model.tied and _HEAD in file_of and places[EMBEDDING][0] != _HEAD
    if stored_twice and not head_is_embedding(read, untied):
        warnings.warn(
            f"{folder / CONFIG} ties the head to the embedding, but the stored {_HEAD} differs from it. "
            "As in transformers, both are kept, untied.",
            stacklevel=1,
        )
        model = untied
    origin = Origin(
        config=config,
        generation_config=settings_in(folder, GENERATION_CONFIG) or None,
        dtype=_dtype_name(read, model),
    )
    return Checkpoint(folder, model, {"weight": read}, folder_tokenizer(folder, origin))


def _dtype_name(source: WeightSource, model: ModelConfig) -> str:
    return str(type_of(source, model_weights(model)[EMBEDDING])).removeprefix("torch.")


def save_hf(folder: Path, model: ModelConfig, source: WeightSource, tokenizer: Tokenizer | None) -> None:
    metadata = export_metadata(model, tokenizer, _dtype_name(source, model))
    ours = model_weights(model)
    dtype = type_of(source, ours[EMBEDDING])

    def read(name: str, box: Box) -> Tensor:
        return source(name, box) if name in ours else torch.zeros(shape_of(box), dtype=dtype)

    def rows(stack: _Stack) -> Iterator[Tensor]:
        parts = (read(weight.name, box) for weight in stack.weights for box in slabs(whole(weight.shape)))
        yield from [torch.cat(list(parts)).t()] if stack.transposed else parts

    streams = {
        name: Stream(tuple(stack.shape), type_of(read, *stack.weights), rows(stack))
        for name, stack in _stacks(metadata.model, metadata.family).items()
    }
    shards: list[dict[str, Stream]] = []
    for key, stream in streams.items():
        if not shards or sum(held.nbytes for held in shards[-1].values()) + stream.nbytes > _SHARD_BYTES:
            shards.append({})
        shards[-1][key] = stream
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SINGLE_FILE
        write_safetensors(folder / name, shard)
        weight_map |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        size = sum(stream.nbytes for stream in streams.values())
        write_bytes(folder / SHARD_INDEX, json_bytes({"metadata": {"total_size": size}, "weight_map": weight_map}))
    for name, content in metadata.files.items():
        write_bytes(folder / name, content)
