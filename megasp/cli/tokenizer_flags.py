"""Megatron's spelling of a tokenizer option, for each command that takes one."""

from megasp.config.data import TokenizerConfig
from megasp.config.flags import Parser


def add_special_tokens_switch(parser: Parser) -> None:
    """Add --tokenizer-hf-no-include-special-tokens to a parser that has the tokenizer flags."""
    parser.groups[TokenizerConfig].add_argument(
        "--tokenizer-hf-no-include-special-tokens",
        dest="tokenizer_hf_include_special_tokens",
        action="store_false",
        help="Megatron's name for --no-tokenizer-hf-include-special-tokens",
    )
