"""Convert a checkpoint between megasp, Megatron and Hugging Face. A change of layout needs no conversion."""

from collections.abc import Sequence

from megasp.checkpoint.convert import ConvertConfig, convert
from megasp.checkpoint.megatron.writer import FLAGS_FILE, MegatronTarget
from megasp.cli.signals import unwinding_on_termination
from megasp.config.parsing.flags import Parser, build


def run(argv: Sequence[str]) -> None:
    """Run `megasp convert` with the flags `argv`."""
    given = Parser("convert", __doc__, ConvertConfig, MegatronTarget).given(argv)
    config, target = build(ConvertConfig, given), build(MegatronTarget, given)
    with unwinding_on_termination():
        source = convert(config, target)
    print(f"wrote {config.save_dir}")
    if source.progress and config.saver != "peft":
        print(f"It has the weights of iteration {source.progress.iteration}; a run from it starts at iteration 0.")
    if config.saver == "megatron":
        print(f"Give Megatron the flags in {config.save_dir / FLAGS_FILE}.")
        if (impl := target.saver_transformer_impl) != "both":
            print(f"With another --transformer-impl than {impl}, it skips the norms: see --saver-transformer-impl.")
