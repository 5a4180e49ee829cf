"""--quantize-base nf4 on the layers of `transformers`, against PEFT over the values of bitsandbytes."""

import nf4
import peft
import pytest
import torch
from support import layout_flags, words
from tiny_models import FLAGS, assert_same_history, default_settings, load, samples, save_tiny, train, train_reference


@pytest.mark.parametrize(
    ("model_type", "targets", "stages"),
    [
        ("gpt2", ["c_attn"], "[{}]"),
        pytest.param("qwen3_moe", ["q_proj", "o_proj"], "[{}]", marks=pytest.mark.system),
        pytest.param(
            "qwen2_moe",
            ["v_proj"],
            "[{dp: 2, sharding: optim_grads_params, recompute: full}]",
            marks=pytest.mark.system,
        ),
    ],
)
def test_training_matches_peft(tmp_path, model_type, targets, stages):
    start = save_tiny(tmp_path / "start", default_settings(model_type))
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, fan_in_fan_out=model_type == "gpt2")
    model = peft.get_peft_model(nf4.round_layers(load(start)), config).train()
    model.save_pretrained(tmp_path / "adapter")
    argv = words(FLAGS, "--quantize-base nf4 --load", start, "--lora-load", tmp_path / "adapter")
    history = train(argv + layout_flags(tmp_path, stages), ranks=2 if "dp" in stages else 1)
    assert_same_history(history, train_reference(model, [samples()]))
