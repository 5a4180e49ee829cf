"""A spec for tests, whose layers differ widely in cost: --spec layout.uneven_layers wide_start"""

from dataclasses import dataclass, replace

from megasp import ConfigError
from megasp.model import MLPSpec, gpt_spec

SPEC = "--spec layout.uneven_layers wide_start"


@dataclass(frozen=True)
class FussyMLPSpec(MLPSpec):
    """It refuses TP and selective recomputation."""

    def check(self, stage):
        if stage.tp > 1 or stage.recompute.kind == "selective":
            raise ConfigError(f"stages[{stage.index}] does not suit this block.")


def wide_start(config):
    """The first quarter of the layers have an MLP that is eight times as wide."""
    model = gpt_spec(config)
    wide = model.layers[0].with_block("mlp", MLPSpec(config.hidden_size, 8 * config.ffn_hidden_size))
    count = config.num_layers // 4
    return replace(model, layers=(wide,) * count + model.layers[count:])


def fussy_end(config):
    """Only the last layer has a `FussyMLPSpec`."""
    model = gpt_spec(config)
    last = model.layers[-1].with_block("mlp", FussyMLPSpec(config.hidden_size, config.ffn_hidden_size))
    return replace(model, layers=(*model.layers[:-1], last))
