"""Convert a checkpoint from or to Hugging Face. A change of layout needs no conversion."""

from collections.abc import Sequence

from megasp.checkpoint._convert import ConvertConfig, convert
from megasp.cli._flags import Parser, build


def run(argv: Sequence[str]) -> None:
    config = build(ConvertConfig, Parser("convert", __doc__, ConvertConfig).given(argv))
    convert(config)
    print(f"wrote {config.save_dir}")
