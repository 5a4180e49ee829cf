"""Checks that `AutoTokenizer` gets from an export the ids that the model was trained on.

It chooses a class by the `model_type` in config.json, which an export may change, and which an adapter's folder lacks.
Most classes apply their own family's rules to the vocabulary, whatever the tokenizer.json says.
"""

import warnings
from typing import Any

from megasp.data.tokenizers.auto import load_auto_tokenizer
from megasp.data.tokenizers.files import SPECIAL_TOKENS, TOKENIZER_CONFIG, TOKENIZER_JSON, Files, matching
from megasp.data.tokenizers.kinds import Tokenizer
from megasp.errors import ConfigError

_PROBED_TOKENS = 2**12
_PROBED_ADDED_TOKENS = 8
# Families differ in how they treat digits, white space, contractions, letter case and combining marks.
_TEXTS = ("In 1987, it's 12345.", "  two\n    1. THEY'LL camelCase\t\r\n\n ", "cafe\u0301 \ufb01 नमस्ते 世界")


def as_served(tokenizer: Tokenizer, files: Files) -> Files | None:
    """Return an export's `files`, with the tokenizer rewritten if they would give other ids than `tokenizer`.

    Return None if the config.json among them forces a class that gives other ids.
    """
    if tokenizer.kind == "NullTokenizer":
        return files
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They have come with `files`.
        plain = tokenizer.for_transformers()
    texts = _probes(tokenizer)
    expected = _served_ids(plain, texts)
    if expected is None:  # `transformers` cannot load it in any form.
        return files
    rewritten = files | matching(plain, (TOKENIZER_JSON, TOKENIZER_CONFIG, SPECIAL_TOKENS))
    return next((candidate for candidate in (files, rewritten) if _served_ids(candidate, texts) == expected), None)


def _probes(tokenizer: Tokenizer) -> list[str]:
    """List texts to compare. Other rules matter where they cut through a token, so most are the vocabulary's own."""
    ids = range(0, tokenizer.vocab_size, -(-tokenizer.vocab_size // _PROBED_TOKENS))
    added = map(tokenizer.token, sorted(tokenizer.added_ids())[-_PROBED_ADDED_TOKENS:])
    return [*_TEXTS, *(f"{token}the {token} the" for token in added), *(tokenizer.decode([number]) for number in ids)]


def _served_ids(files: Files, texts: list[str]) -> list[list[int] | None] | None:
    """Encode `texts` as a server would, with any BOS. A tokenizer that cannot be loaded gives None."""
    try:
        auto = load_auto_tokenizer(files, "the export")
    except ConfigError:
        return None
    return _encoded(auto, texts)


def _encoded(auto: Any, texts: list[str]) -> list[list[int] | None]:
    """Encode `texts` in as few calls as possible. A text that cannot be encoded gives None."""
    try:
        return list(auto(texts, return_attention_mask=False, return_token_type_ids=False, verbose=False)["input_ids"])
    except Exception:  # A vocabulary may lack a token for unknown text. The library raises nothing narrower.
        half = len(texts) // 2
        return _encoded(auto, texts[:half]) + _encoded(auto, texts[half:]) if half else [None]
