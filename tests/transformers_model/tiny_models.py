"""Tiny `transformers` models of any family, and what it means for megasp to match one.

The reference is the library alone: `from_pretrained`, eager kernels and PyTorch's AdamW.
"""

import json

import pytest
import torch
import transformers
from ranks import run_ranks
from safetensors.torch import load_file

from megasp import Trainer
from megasp.checkpoint.formats import open_checkpoint
from megasp.cli.main import main
from megasp.generation import Prompt, Sampler, SamplingConfig
from megasp.transformers_model.config import with_layer_count
from megasp.transformers_model.library import for_training, parse_config, settings_of
from megasp.transformers_model.miniature import miniature

LAYERS, SAMPLES, SEQ_LENGTH, STEPS = 4, 4, 20, 2
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
# Every step takes all the samples, so their order does not matter. A large epsilon lets the gradient's scale show.
FLAGS = f"""--finetune --model-impl transformers --device cpu --seq-length {SEQ_LENGTH} --micro-batch-size 1
--global-batch-size {SAMPLES} --train-iters {STEPS} --eval-iters 0 --lr 1e-2 --lr-decay-style constant
--adam-eps 1e-3 --weight-decay 0.1 --clip-grad 1"""
# Some default configs leave these keys empty, and then do not build.
_FILLERS = {"head_dim": 64, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4}
_FILLERS |= {"n_shared_experts": 1}


def default_settings(model_type, fill=False, cut=True, **changes):
    """The family's default config, which has the widths of a real model, with its first layers."""
    settings = settings_of(transformers.AutoConfig.for_model(model_type))
    if fill:
        settings |= {key: value for key, value in _FILLERS.items() if settings.get(key, 0) is None}
    if "is_decoder" in settings and not settings.get("is_encoder_decoder"):
        settings["is_decoder"] = True
    settings = settings_of(parse_config(settings))
    for own in (settings, settings.get("text_config") or {}):
        for key in ("num_hidden_layers", "decoder_layers", "num_layers", "n_layer"):
            if cut and isinstance(own.get(key), int) and own[key] > LAYERS:
                return with_layer_count(settings, own[key], LAYERS) | changes
    return settings | changes


def save_tiny(folder, settings, scale=1):
    """A Hugging Face folder of `settings` at a small width. `scale` multiplies its random weights."""
    torch.manual_seed(1)
    config = parse_config(miniature(for_training(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **EAGER)
    with torch.no_grad():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.nn.Parameter) or name.endswith("bias"):
                tensor.add_(torch.randn_like(tensor), alpha=0.1 if tensor.ndim < 2 else 0.03).mul_(scale)
    model.save_pretrained(folder)
    return folder


def load(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **EAGER | options
    )
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    with torch.device("meta"):  # Loading unfreezes what the class freezes, such as Marian's sinusoidal positions.
        built = type(model)(model.config)
    for name, weight in built.named_parameters():
        model.get_parameter(name).requires_grad_(weight.requires_grad)
    return model


def samples(vocab_size=200):
    return torch.randint(vocab_size, (SAMPLES, SEQ_LENGTH + 1), generator=torch.Generator().manual_seed(2))


def train_reference(model, documents):
    """Each step's loss and gradient norm. `documents` are batches of ids."""
    decays = {name for name, weight in model.named_parameters() if weight.ndim > 1 and not name.endswith("bias")}
    groups = [{"params": [weight], "weight_decay": 0.1 * (name in decays)} for name, weight in model.named_parameters()]
    optimizer, history = torch.optim.AdamW(groups, lr=1e-2, eps=1e-3), []
    for _ in range(STEPS):
        logits = torch.cat([model(input_ids=ids[:, :-1], use_cache=False).logits.flatten(0, 1) for ids in documents])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([ids[:, 1:].flatten() for ids in documents]))
        loss.backward()
        grads = [weight.grad.double() for weight in model.parameters() if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(grads)  # In fp32, the CPU's running sum falls short on a large matrix.
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1, norm)
        history.append((loss.item(), norm.item()))
        optimizer.step()
        optimizer.zero_grad()
    return history


def train(argv, items=None, ranks=1):
    """Each step's loss and gradient norm, from megasp."""
    items = items or [{"input_ids": ids} for ids in samples().tolist()]
    return _train(argv, items) if ranks == 1 else run_ranks(ranks, _train, argv, items)[0]


def _train(argv, items):
    with Trainer(argv, train_data=items) as trainer:
        rows = []
        while not trainer.finished:
            rows.append(trainer.step())
    return [(row["loss"], row["grad_norm"]) for row in rows]


def convert(source, target, saver, *flags):
    assert main("convert", ["--load-dir", str(source), "--save-dir", str(target), "--saver", saver, *flags]) == 0
    return target


def assert_same_history(history, expected):
    for (loss, norm), (expected_loss, expected_norm) in zip(history, expected, strict=True):
        assert loss == pytest.approx(expected_loss, rel=5e-6)
        assert norm == pytest.approx(expected_norm, rel=2e-5)


def assert_matches(folder, start, flags=(), ranks=1):
    """Training from the Hugging Face folder `start`, and the export that follows."""
    history = train([*FLAGS.split(), *flags, "--load", start, "--save", folder / "trained"], ranks=ranks)
    model = load(start).train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert_same_history(history, train_reference(model, [samples()]))

    end = convert(folder / "trained", folder / "end", "hf")
    assert _stored_shapes(end) == _stored_shapes(start)
    theirs = json.loads((start / "config.json").read_text())
    dropped = {key: 0 for key in ("num_nextn_predict_layers", "num_mtp_layers") if theirs.get(key)}
    assert json.loads((end / "config.json").read_text()) == theirs | dropped
    exported = load(end).state_dict()
    for name, expected in model.state_dict().items():
        rounding = 1e-6 * expected.numel() ** 0.5  # For a tensor whose gradient is nothing but rounding.
        assert (exported[name] - expected).norm() <= 5e-4 * (expected - before[name]).norm() + rounding, name


def assert_generates(start):
    """Each token that megasp picks is the likeliest by the model's own forward pass over the whole text."""
    checkpoint, model = open_checkpoint(str(start), impl="transformers"), load(start)
    sampler = Sampler(checkpoint.model, checkpoint.sources["weight"], torch.device("cpu"), torch.float32)
    prompts = [samples()[0, :6].tolist(), samples()[1, :2].tolist()]
    completions = sampler.generate([*map(Prompt, prompts)], SamplingConfig(max_new_tokens=8, temperature=0), 200)
    for prompt, completion in zip(prompts, completions, strict=True):
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([prompt + completion.ids]), use_cache=False).logits[0, -9:-1, :200]
        torch.testing.assert_close(logits[range(8), completion.ids], logits.max(1).values)


def _stored_shapes(folder):
    return {key: tensor.shape for key, tensor in load_file(folder / "model.safetensors").items()}
