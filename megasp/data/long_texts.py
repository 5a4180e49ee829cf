"""Encoding a long text a part at a time, since the libraries take a hundred bytes or more for each character.

A cut is made only where the tokens before it do not change when the text after it is added. Each part is then encoded
behind the end of the part before, whose tokens are dropped, so that it gets none of the treatment of a text's start.
"""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from megasp.config.base import ConfigError

LONG_TEXT = 2**20  # Characters. Shorter texts are encoded whole.
_PART, _CONTEXT, _TRIES = 2**18, 2**10, 2**9
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)\W")

Encode = Callable[[str], list[int]]


class _Cut(NamedTuple):
    place: int
    context_start: int
    context_ids: list[int]  # Of the text from there to `place`.


def encode_in_parts(text: str, encode: Encode) -> Iterator[list[int]]:
    cut = _Cut(0, 0, [])
    while cut.place < len(text):
        is_last = len(text) - cut.place <= 2 * _PART
        following = _Cut(len(text), len(text), []) if is_last else _find_cut(text, cut.place + _PART, encode)
        ids = encode(text[cut.context_start : following.place])
        if ids[: len(cut.context_ids)] != cut.context_ids:
            raise _no_cut(cut.place)
        yield ids[len(cut.context_ids) :]
        cut = following


def _find_cut(text: str, first: int, encode: Encode) -> _Cut:
    """A place from `first` on: the end of a word if there is one, and otherwise of any token."""
    word_ends = (found.start() for found in _WORD_END.finditer(text, first, first + _PART - _CONTEXT))
    between_words = ((place, place - _CONTEXT) for place in islice(word_ends, _TRIES))
    inside_a_word = ((place, first - _CONTEXT) for place in range(first, first + _TRIES))
    for place, start in chain(between_words, inside_a_word):
        ids = encode(text[start:place])
        if encode(text[start : place + _CONTEXT])[: len(ids)] == ids:
            return _Cut(place, start, ids)
    raise _no_cut(first)


def _no_cut(place: int) -> ConfigError:
    return ConfigError(
        f"This document is too long to tokenize whole, and near character {place:,} it cannot be cut without "
        "changing its tokens. Split it into several documents."
    )
