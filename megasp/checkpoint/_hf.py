"""Hugging Face folders in and out, a tensor at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from megasp.checkpoint._checkpoint import Checkpoint
from megasp.checkpoint._files import TensorFiles, write_bytes
from megasp.checkpoint._hf_config import export_config, import_config
from megasp.checkpoint._streams import Stream, slabs, type_of, write_safetensors
from megasp.config._base import ConfigError, read_json
from megasp.config._model import ModelConfig
from megasp.data._tokenizers import Tokenizer, saved_tokenizer
from megasp.layout._boxes import Box, whole
from megasp.layout._weights import EMBEDDING, Weight, model_weights
from megasp.model._init import WeightSource

CONFIG = "config.json"
_SINGLE, _INDEX, _HEAD = "model.safetensors", "model.safetensors.index.json", "lm_head.weight"
WEIGHT_FILES = (_SINGLE, _INDEX, "model-*.safetensors")
_SHARD_BYTES = 2 * 10**9
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")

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
    model, files = import_config(config, folder / CONFIG), TensorFiles(folder)
    if (folder / _SINGLE).is_file():
        names = {_SINGLE}
    elif (folder / _INDEX).is_file():
        names = set(read_json(folder / _INDEX).get("weight_map", {}).values())
    else:
        raise ConfigError(
            f"{folder} has no {_SINGLE}, and megasp does not unpickle .bin files. Load the model in "
            "transformers and call save_pretrained, which writes safetensors."
        )
    file_of = {key: name for name in sorted(names) for key in files.open(name).keys()}  # noqa: SIM118
    places: dict[str, tuple[str, int, bool]] = {}  # Our name -> their key, our first row in it, transposed.
    for name, stack in _stacks(model, config["model_type"]).items():
        key = name if name in file_of else name.split(".", 1)[1]  # A base model's file has no prefix.
        shape = files.open(file_of[key]).get_slice(key).get_shape() if key in file_of else None
        if shape != stack.shape:
            found = "lack it" if shape is None else f"have {shape}"
            raise ConfigError(
                f"{folder / CONFIG} implies {name} of shape {stack.shape}, but the weights {found}. "
                "Use the config.json that was saved with them."
            )
        first = 0
        for weight in stack.weights:
            places[weight.name], first = (key, first, stack.transposed), first + weight.shape[0]

    def read(name: str, box: Box) -> Tensor:
        key, first, transposed = places[name]
        slices = (slice(first + box[0].start, first + box[0].stop), *(slice(a.start, a.stop) for a in box[1:]))
        return files.read(file_of[key], key, slices[::-1]).t() if transposed else files.read(file_of[key], key, slices)

    unused = {key for key in file_of if not _BUFFERS.fullmatch(key)} - {key for key, _, _ in places.values()}
    if _HEAD in unused:  # Some tied models store the table twice.
        corner = (range(min(8, model.vocab_size)), range(model.hidden_size))
        if torch.equal(files.read(file_of[_HEAD], _HEAD, (slice(len(corner[0])),)), read(EMBEDDING, corner)):
            unused.remove(_HEAD)
    if unused:
        raise ConfigError(
            f"{folder} holds {min(unused)}, for which its config.json has no place. "
            "Use the config.json that was saved with the weights."
        )
    tokenizer = None
    if (folder / "tokenizer.json").is_file():
        tokenizer = saved_tokenizer("HuggingFaceTokenizer", folder)
    elif (folder / "tokenizer.model").is_file():
        tokenizer = saved_tokenizer("SentencePieceTokenizer", folder)
    elif (folder / "merges.txt").is_file() and not config["model_type"].startswith("qwen"):  # Qwen splits differently.
        tokenizer = saved_tokenizer("GPT2BPETokenizer", folder)
    return Checkpoint(folder, model, {"weight": read}, tokenizer)


def save_hf(folder: Path, model: ModelConfig, source: WeightSource, tokenizer: Tokenizer | None) -> None:
    config = export_config(model)
    for role in ("bos", "eos", "pad"):
        config[f"{role}_token_id"] = getattr(tokenizer, role, None)

    def rows(stack: _Stack) -> Iterator[Tensor]:
        parts = (source(weight.name, box) for weight in stack.weights for box in slabs(whole(weight.shape)))
        yield from [torch.cat(list(parts)).t()] if stack.transposed else parts

    streams = {
        name: Stream(tuple(stack.shape), type_of(source, stack.weights[0]), rows(stack))
        for name, stack in _stacks(model, config["model_type"]).items()
    }
    config["dtype"] = config["torch_dtype"] = str(next(iter(streams.values())).dtype).removeprefix("torch.")
    shards: list[dict[str, Stream]] = []
    for key, stream in streams.items():
        if not shards or sum(held.nbytes for held in shards[-1].values()) + stream.nbytes > _SHARD_BYTES:
            shards.append({})
        shards[-1][key] = stream
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else _SINGLE
        write_safetensors(folder / name, shard)
        weight_map |= dict.fromkeys(shard, name)
    texts = {CONFIG: config}
    if len(shards) > 1:
        size = sum(stream.nbytes for stream in streams.values())
        texts[_INDEX] = {"metadata": {"total_size": size}, "weight_map": weight_map}
    contents = {name: json.dumps(text, indent=2).encode() for name, text in texts.items()}
    for name, content in (contents | (tokenizer.files if tokenizer else {})).items():
        write_bytes(folder / name, content)
