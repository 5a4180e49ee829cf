"""Sample text from a checkpoint, in one process."""

import warnings
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field

from megasp.checkpoint.formats import open_checkpoint
from megasp.cli.tokenizer_flags import add_special_tokens_switch
from megasp.config.base import Section, flag
from megasp.config.data import TokenizerConfig
from megasp.config.flags import Parser, build
from megasp.config.model import ModelImpl
from megasp.data.tokenizers import build_tokenizer
from megasp.errors import ConfigError
from megasp.model.generation import Sampler, SamplingConfig
from megasp.model.registry import register_spec
from megasp.mpu.context import choose_device

_LIMIT = 2**31


class _Request(Section):
    """Model and prompt"""

    load: str = Field(description="a megasp, Megatron or Hugging Face folder, or a hub name")
    prompt: str = Field(default="", description="the text to continue; none starts a new document")
    device: Literal["cpu", "cuda"] | None = Field(default=None, description="default: cuda where there is one")
    spec: list[str] | None = Field(default=None, description="MODULE FUNCTION, for a model with blocks of its own")
    model_impl: ModelImpl = Field(default="auto", description="whose layers run the model")
    bf16: bool = Field(default=False, description="compute in bfloat16")


def run(argv: Sequence[str]) -> None:
    parser = Parser("generate", __doc__, _Request, SamplingConfig, TokenizerConfig)
    add_special_tokens_switch(parser)
    given = parser.given(argv)
    request, sampling = build(_Request, given), build(SamplingConfig, given)
    for name in ("max_new_tokens", "top_k", "temperature"):
        if getattr(sampling, name) > _LIMIT:
            raise ConfigError(f"{flag(name)} is {getattr(sampling, name)}, and the limit is {_LIMIT:,}. Lower it.")
    device, checkpoint = choose_device(request.device), open_checkpoint(request.load, impl=request.model_impl)
    config = build(TokenizerConfig, given)
    if config.tokenizer_hf_include_special_tokens is None:  # As `transformers` does for a prompt.
        config = config.model_copy(update={"tokenizer_hf_include_special_tokens": True})
    model, tokenizer = checkpoint.model, build_tokenizer(config, checkpoint.tokenizer)
    if request.spec:
        if not model.spec:
            raise ConfigError(f"{request.load} was not trained with --spec. Drop the flag.")
        model = model.model_copy(update={"spec": register_spec(request.spec)})
    if tokenizer.vocab_size > model.vocab_size:
        raise ConfigError(
            f"The tokenizer has {tokenizer.vocab_size} ids, but the model has only {model.vocab_size}. "
            "Use the tokenizer that it was trained with."
        )
    ids = tokenizer.encode(request.prompt)
    if len(ids) > model.max_position_embeddings:
        raise ConfigError(
            f"--prompt has {len(ids)} tokens, but the model has {model.max_position_embeddings} positions. Shorten it."
        )
    if spare := [tokenizer.token(number) for number in ids if number >= model.vocab_size]:
        raise ConfigError(f"--prompt holds the token {spare[0]}, for which the model has no embedding. Remove it.")
    prompt = list(ids) or [tokenizer.eod("An empty --prompt")]
    sampler = Sampler(model, checkpoint.sources["weight"], device, torch.bfloat16 if request.bf16 else torch.float32)
    for token in sampler.generate(prompt, sampling, tokenizer.vocab_size):
        if token in tokenizer.end_ids:
            break
        ids.append(token)
    else:
        if len(prompt) + sampling.max_new_tokens - 1 > model.max_position_embeddings:
            warnings.warn(f"The text stops at the model's {model.max_position_embeddings} positions.", stacklevel=1)
    print(tokenizer.decode(ids[1:] if ids[:1] == [tokenizer.bos] else ids))
