"""Models whose layers pass on more than one plain vector for each token, cut into stages."""

import pytest
from support import layout_flags, words
from tiny_models import assert_matches, default_settings, save_tiny

from megasp.registry import model_spec
from megasp.transformers_model.config import model_config

_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 512}
_SIZES |= {"num_hidden_layers": 4, "intermediate_size": 32, "vocab_size_per_layer_input": 512, "rms_norm_eps": 0.1}
_SIZES |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "per_layer_config": {}}
_SHARING = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}


def test_only_what_a_later_layer_reads_is_carried():
    """Gemma 4's last layers store their keys and values even if no layer reuses them."""
    spec = model_spec(model_config(default_settings("gemma4_text", **_SIZES, hidden_size_per_layer_input=0)))
    assert not any(spec.carried)


@pytest.mark.system
@pytest.mark.parametrize(
    ("family", "changes", "stages", "flags", "ranks"),
    [
        ("gemma4_text", {}, "[{dp: 2, sharding: optim_grads_params}, {recompute: full}]", "--pipeline-schedule zbv", 3),
        # Its activation is [streams, b, s, h]. With two streams, only a trial tells that axis from the samples'.
        (
            "gemma3n_text",
            {"altup_num_inputs": 2},
            "[{layers: 1}, {layers: 3, head_share: 1}, {layers: 0, head_share: 1}]",
            "",
            3,
        ),
    ],
)
def test_a_pipeline_matches_the_uncut_model(tmp_path, family, changes, stages, flags, ranks):
    start = save_tiny(tmp_path / "start", default_settings(family, **_SIZES, **_SHARING, **changes))
    assert_matches(tmp_path, start, words(flags) + layout_flags(tmp_path, stages), ranks)
