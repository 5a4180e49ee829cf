"""Small tokenizers in each set of files that Hugging Face folders come with."""

import io
import json
from functools import cache
from pydoc_data.topics import topics

import sentencepiece
import tokenizers

MANUAL = "\n\n".join(topics.values())[:60_000]
SIZE = 400  # Ids in each vocabulary, before added tokens.
TEMPLATE = "{% for message in messages %}{{ message.content }}<turn>{% endfor %}"
TEXTS = [
    *MANUAL.split("\n\n")[:40],
    " a leading space, and two  spaces\tand a tab ",
    "In 1608, naïve 茶 🙂, cafe\u0301 and \ufb01ne <0x41>",
    "<call>the</call> a <turn> b<turn>c  <mask>  d [PAD] <image>",
]
TEXTS_WITH_SPECIALS = [*TEXTS, "<s>one</s> two<|endoftext|> three <unk>"]


@cache
def sentencepiece_model(**options):
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    settings |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True} | options
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(MANUAL.splitlines()), model_writer=model, vocab_size=SIZE, minloglevel=2, **settings
    )
    return model.getvalue()


@cache
def _byte_pairs():
    trainer = tokenizers.ByteLevelBPETokenizer()
    trainer.train_from_iterator([MANUAL], SIZE, special_tokens=["<|endoftext|>", "<s>"], show_progress=False)
    return trainer.to_str()


def byte_pairs():
    """A byte-level BPE whose ids 0 and 1 are `<|endoftext|>` and `<s>`."""
    return tokenizers.Tokenizer.from_str(_byte_pairs())


def added(content, **options):
    plain = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word"), False)
    return {"content": content, **plain, "special": True, **options}


def write_files(folder, files):
    """A value is bytes, text, or content for JSON."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, bytes | str) else json.dumps(content)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def gpt2_files():
    model = json.loads(_byte_pairs())["model"]
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    return {"vocab.json": model["vocab"], "merges.txt": f"#version: 0.2\n{merges}"}


def file_sets():
    """By name: the files, and the family that they usually come with."""
    with_bos = byte_pairs()
    with_bos.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    fast, pieces = {"tokenizer.json": with_bos.to_str()}, {"tokenizer.model": sentencepiece_model()}
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    llama = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TEMPLATE}
    new = [added("<turn>"), added("<call>", special=False), added("<mask>", lstrip=True, rstrip=True)]
    numbered = {"added_tokens_decoder": {str(SIZE + number): token for number, token in enumerate(new)}}
    named = {"pad_token": "[PAD]", "image_token": "<image>", "additional_special_tokens": ["<turn>", "<call>"]}
    older = {
        "added_tokens.json": {"<call>": SIZE + 1, "<turn>": SIZE},
        "special_tokens_map.json": {"eos_token": added("<turn>", rstrip=True), "pad_token": "[PAD]"},
    }
    templates = {"chat_template.jinja": TEMPLATE, "additional_chat_templates/tool use.jinja": f"é{TEMPLATE}"}

    def config(*parts):
        return {"tokenizer_config.json": {key: value for part in parts for key, value in part.items()}}

    return {
        "bare tokenizer.json": (fast, "llama"),
        "numbered tokens": (fast | config(generic, numbered) | templates, "llama"),
        "named tokens": (fast | config(generic, named), "mistral"),
        "older files": (fast | config(generic) | older, "llama"),
        "split special tokens": (fast | config(generic, numbered, {"split_special_tokens": True}), "llama"),
        "published gpt2": (gpt2_files() | {"tokenizer.json": _byte_pairs()} | config({"model_max_length": 9}), "gpt2"),
        "prefix space": ({"tokenizer.json": _byte_pairs()} | config({"add_prefix_space": True}), "gpt2"),
        "bare merges": (gpt2_files(), "gpt2"),
        "merges with older files": (gpt2_files() | older, "gpt2"),
        "bare qwen merges": (gpt2_files(), "qwen2"),
        "qwen merges": (gpt2_files() | config(numbered, {"eos_token": "<turn>"}), "qwen3"),
        "bare sentencepiece": (pieces, "llama"),
        "llama sentencepiece": (pieces | config(llama, numbered, {"eos_token": "<turn>"}), "llama"),
        "legacy llama": (pieces | config(llama, {"legacy": True, "add_eos_token": True}) | older, "llama"),
        "llama with symbols": (
            {"tokenizer.model": sentencepiece_model(user_defined_symbols="<turn>")} | config(llama),
            "llama",
        ),
    }
