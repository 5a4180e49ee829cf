"""Packed rows and trees on the layers of `transformers`, against the library on one whole sequence at a time."""

from unittest import mock

import pytest
import torch
from tiny_models import FLAGS, assert_same_history, default_settings, load, samples, save_tiny, train, train_reference

from megasp.registry import model_spec
from megasp.transformers_model.config import model_config
from megasp.transformers_model.stage import TransformersStage

SYSTEM = pytest.mark.system


def ragged_sequences():
    """Two branches of a prefix, a sequence that is the start of one of them, and one that shares nothing."""
    first, second, third, _ = samples()
    return [first, torch.cat([first[:17], second[:4]]), first[:19], third[:5]]


@pytest.mark.parametrize(
    ("family", "kind", "is_dense"),
    [
        ("starcoder2", "trees", False),
        pytest.param("gpt_oss", "trees", False, marks=SYSTEM),  # It has sinks, and windows in half of its layers.
        pytest.param("gpt2", "trees", False, marks=SYSTEM),  # Its layers take their mask by position.
        pytest.param("gemma2", "trees", True, marks=SYSTEM),  # It caps its scores.
        pytest.param("gpt_neo", "single", False, marks=SYSTEM),  # Its windows go by a token's place in the row.
        pytest.param("mamba2", "single", False, marks=SYSTEM),
    ],
)
def test_ragged_sequences_train_as_each_does_alone(tmp_path, family, kind, is_dense):
    scale = 0.3 if family == "gpt_neo" else 1  # Its scores are not scaled, which amplifies rounding.
    start, sequences = save_tiny(tmp_path, default_settings(family), scale), ragged_sequences()
    recompute = "--recompute-granularity full --recompute-method block --recompute-num-layers 2 --moe-aux-loss-coeff 0"
    argv = [*FLAGS.split(), *recompute.split(), *["--micro-batch-size", "4", "--seq-length", "32"], "--load", start]
    with mock.patch.object(TransformersStage, "forward", autospec=True, side_effect=TransformersStage.forward) as calls:
        history = train(argv, [{"input_ids": ids.tolist()} for ids in sequences])
    assert_same_history(history, train_reference(load(start).train(), [ids[None] for ids in sequences]))
    spec = calls.call_args.args[0].context.model
    assert (spec.row_kind(32), spec.dense_attention) == (kind, is_dense)
    batches = [call.args[3] for call in calls.call_args_list if call.args[3].ragged]
    assert batches
    assert any(batch.parents for batch in batches) == (kind == "trees")


@SYSTEM
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "factor": 1.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rows_stay_padded_where_their_length_changes_rope(rope):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    rope = rope | {"rope_theta": 1e4, "original_max_position_embeddings": 64}
    spec = model_spec(
        model_config(default_settings("llama", **sizes, max_position_embeddings=64, rope_parameters=rope))
    )
    assert (spec.row_kind(64), spec.row_kind(65)) == ("trees", "padded")
