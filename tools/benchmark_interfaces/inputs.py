"""Makes the inputs without a network: models of random weights, a tokenizer, and Python's manual as text."""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import tokenizers
import torch
import transformers

from tools.benchmark_io.preprocess import documents

FAMILIES = {"native": "llama", "transformers": "starcoder2"}  # By whose layers megasp runs the family.
_END = "<|endoftext|>"


class Size(NamedTuple):
    """The sizes of a model and of the work that is given to it."""

    hidden: int
    layers: int
    vocabulary: int
    seq_length: int
    items: int  # In a step of `Trainer`, and in an evaluation.
    prompts: int
    new_tokens: int
    characters: int  # Of the text to preprocess.
    cluster: str  # In examples/clusters.


SIZES = {
    "small": Size(128, 2, 1024, 128, items=8, prompts=8, new_tokens=16, characters=100_000, cluster="h100_a100_16"),
    "large": Size(512, 4, 4096, 256, items=12, prompts=32, new_tokens=32, characters=3_000_000, cluster="h100_a100"),
}


class Inputs:
    """The files and items of one size. Each model is a Hugging Face folder with the tokenizer in it."""

    def __init__(self, folder: Path, size: Size) -> None:
        self.folder, self.size = folder, size
        self.out = folder / "out"  # For what a race writes.
        texts, generator = documents(size.characters), random.Random(0)
        self.text = _write_rows(folder / "text.jsonl", "text", texts)
        prompts = [text[: generator.randint(20, 120)] for text in generator.sample(texts, size.prompts)]
        self.prompts = _write_rows(folder / "prompts.jsonl", "prompt", prompts)
        self.one_prompt = _write_rows(folder / "prompt.jsonl", "prompt", prompts[:1])
        lengths = [int(size.seq_length / 4 * generator.lognormvariate(0, 0.7)) + 2 for _ in range(size.items)]
        self.items = [
            {"input_ids": generator.choices(range(size.vocabulary), k=min(length, size.seq_length))}
            for length in lengths
        ]
        self.models = {layers: folder / family for layers, family in FAMILIES.items()}
        tokenizer = _tokenizer(size.vocabulary)
        for layers, family in FAMILIES.items():
            _model(family, size).save_pretrained(self.models[layers])
            tokenizer.save_pretrained(self.models[layers])


def _write_rows(path: Path, key: str, texts: list[str]) -> Path:
    path.write_text("".join(json.dumps({key: text}) + "\n" for text in texts), "utf-8")
    return path


def _tokenizer(vocabulary: int) -> transformers.PreTrainedTokenizerFast:
    trainer = tokenizers.ByteLevelBPETokenizer()
    trainer.train_from_iterator(topics.values(), vocabulary, 1, show_progress=False, special_tokens=[_END])
    trained = tokenizers.Tokenizer.from_str(trainer.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained, eos_token=_END, pad_token=_END)


def _model(family: str, size: Size) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=size.hidden,
        intermediate_size=size.hidden * 11 // 4,
        num_hidden_layers=size.layers,
        num_attention_heads=size.hidden // 64,
        num_key_value_heads=size.hidden // 128,
        vocab_size=size.vocabulary,
        max_position_embeddings=size.seq_length,
        tie_word_embeddings=False,  # With random tied weights, a model only repeats its last token.
        bos_token_id=None,
        eos_token_id=0,
        pad_token_id=None,
    )
    torch.manual_seed(0)
    model: transformers.PreTrainedModel = transformers.AutoModelForCausalLM.from_config(config)
    return model
