"""The training command's flags, as `plan` and `profile` take them: pasted whole, or with only what sizes the work."""

from collections.abc import Sequence
from pathlib import Path

from megasp.config.base import flag
from megasp.config.data import SPLIT_PATHS, WHOLE_DATA
from megasp.config.model import ModelConfig
from megasp.config.options import Options
from megasp.config.train_flags import parse
from megasp.data.tokenizers import build_tokenizer
from megasp.planner.profiles import Shape
from megasp.training.model_flags import resolve_model


def pasted(argv: Sequence[str]) -> tuple[Options, ModelConfig, Shape]:
    """No data is read, and a checkpoint or tokenizer only if the model's size depends on it."""
    given = {word.split("=")[0] for word in argv}
    data = [] if given & set(map(flag, WHOLE_DATA + SPLIT_PATHS)) else ["--mock-data"]
    length = [] if given & {"--train-iters", "--train-samples"} else ["--train-iters", "1"]
    options, model_flags = parse([*argv, *data, *length])
    saves, start = options.checkpoint, None
    if saves.use_checkpoint_args:
        from megasp.checkpoint.formats import holds_checkpoint, open_checkpoint  # Planning needs no torch otherwise.

        resumes = saves.load and (holds_checkpoint(Path(saves.load)) or not saves.pretrained_checkpoint)
        start = open_checkpoint(str(saves.load if resumes else saves.pretrained_checkpoint))
    size = 1 if start else options.tokenizer.vocab_size or build_tokenizer(options.tokenizer).vocab_size
    model = resolve_model(model_flags, start, saves.use_checkpoint_args, size)
    sizes = {"hidden_size": model.hidden_size, "ffn_hidden_size": model.ffn_hidden_size}
    return options, model, Shape(dtype=options.device.dtype_name, seq_length=options.data.seq_length, **sizes)
