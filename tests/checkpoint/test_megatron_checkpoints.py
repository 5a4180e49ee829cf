"""Megatron's checkpoints in and out, against megatron-core."""

import importlib.util
import io
import json
import os
import pickle
import random
import shutil
from argparse import Namespace
from collections import OrderedDict
from unittest import mock

import megatron_ranks
import numpy as np
import pytest
import reference
import safetensors.torch
import torch
from once import once
from ranks import run_ranks
from support import GPT, LLAMA, ROOT, UNTIED, VOCAB, metrics, planned, refusal, save_weights, stored, train, words
from torch.testing import assert_close

from megasp.checkpoint import megatron_import, streams
from megasp.checkpoint.formats import open_checkpoint
from megasp.checkpoint.megatron_formats import DistFiles
from megasp.checkpoint.torch_files import StoredTensor
from megasp.cli.main import main
from megasp.data.tokenizers import build_tokenizer

IDS = torch.randint(VOCAB, (2, 16), generator=torch.Generator().manual_seed(0))
SAMPLE = ROOT.parent / "shared/data/megatron_checkpoint"
_GPT = {"num_layers": 4, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4, "kv_channels": 4}
_GPT |= {"group_query_attention": False, "num_query_groups": 1, "swiglu": False, "bias_gelu_fusion": True}
_GPT |= {"max_position_embeddings": 16, "position_embedding_type": "learned_absolute", "layernorm_epsilon": 1e-2}
_GPT |= {"rotary_base": 50, "rotary_percent": 1.0, "untie_embeddings_and_output_weights": False}
_GPT |= {"tokenizer_type": "NullTokenizer", "vocab_size": VOCAB - 1, "padded_vocab_size": 64}
_GPT |= {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2, "hidden_dropout": 0.0}
_GPT |= {"attention_dropout": 0.0, "consumed_train_samples": 14, "global_batch_size": 7}
_LLAMA = _GPT | {"group_query_attention": True, "num_query_groups": 2, "swiglu": True, "add_bias_linear": False}
_LLAMA |= {"position_embedding_type": "rope", "normalization": "RMSNorm", "untie_embeddings_and_output_weights": True}
IMPORTS = {
    "tied gpt, uneven stages": _GPT | {"decoder_first_pipeline_num_layers": 3, "qk_layernorm": True},
    "interleaved llama": _LLAMA | {"virtual_pipeline_model_parallel_size": 2, "add_qkv_bias": True},
    "fewer groups than ranks": _LLAMA
    | {"tensor_model_parallel_size": 4, "pipeline_model_parallel_size": 1, "num_layers": 1}
    | {"add_bias_linear": True, "rotary_percent": 0.5},
}
_EVEN = "--num-attention-heads 4 --ffn-hidden-size 24 --mock-data"
EXPORTS = {
    "tied gpt, uneven stages": (f"{GPT} --qk-layernorm", 2, 2),
    "fewer groups than ranks": (f"{LLAMA} --add-qkv-bias --use-rope-scaling --window-size 5,0", 4, 1),
    "four stages": (f"{GPT} {UNTIED} --no-bias-gelu-fusion --num-layers 7", 1, 4),
    "llama": (f"{LLAMA} {UNTIED} --num-layers 2 --num-query-groups 4 --qk-layernorm", 2, 2),
}


def convert(source, target, *flags):
    assert main("convert", words("--load-dir", source, "--save-dir", target, *flags)) == 0
    return target


def export(folder, flags, *options):
    model = planned(words(flags)).model_config
    source = save_weights(folder / "ours", model, reference.random_weights(model))
    return convert(source, folder / "export", "--saver megatron --dtype fp32", *options)


def logits(folder, ids=IDS):
    weights = {name: tensor.double() for (kind, name), tensor in stored(folder).items() if kind == "weight"}
    return reference.logits(open_checkpoint(str(folder)).model, weights, ids).float()


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    if not importlib.util.find_spec("megatron"):
        pytest.skip("needs megatron-core")
    return once(tmp_path_factory, run_megatron)


def run_megatron(root):
    """Each case's folder, and megatron-core's logits for it. One set of ranks serves all, since it imports slowly."""
    folders = {("import", name): root / f"import {name}" for name in IMPORTS}
    with mock.patch.object(streams, "_SLAB_ELEMENTS", 50):
        for name, (flags, tp, pp) in EXPORTS.items():
            sizes = f"--target-tensor-parallel-size {tp} --target-pipeline-parallel-size {pp}"
            flags = f"{flags} {_EVEN}"
            folders["export", name] = export(root / name, flags, sizes, "--make-vocab-size-divisible-by 8")
    imports = {folders["import", name]: args for name, args in IMPORTS.items()}
    exports = [folders["export", name] for name in EXPORTS]
    found = run_ranks(4, megatron_ranks.write_and_load, imports, exports, IDS, timeout=240)[0]
    return {case: (folder, found[folder]) for case, folder in folders.items()}


@pytest.mark.parametrize("form", ["torch", "torch_dist", "newest"])
@pytest.mark.parametrize("name", IMPORTS)
def test_an_import_gives_their_logits(theirs, tmp_path, name, form):
    folder, expected = theirs["import", name]
    with mock.patch.object(streams, "_SLAB_ELEMENTS", 50):
        assert_close(logits(convert(folder / form, tmp_path, "--saver megasp")), expected[..., :VOCAB])


@pytest.mark.parametrize("name", EXPORTS)
def test_they_load_an_export_and_give_our_logits(theirs, name):
    folder, found = theirs["export", name]
    expected = logits(folder.with_name("ours"))
    assert_close(found[..., :VOCAB], expected)
    assert_close(found[..., VOCAB:], expected.mean(-1, keepdim=True).expand_as(found[..., VOCAB:]))
    assert_close(logits(folder), expected)


@pytest.mark.skipif(not SAMPLE.is_dir(), reason="needs the sample checkpoints")
@pytest.mark.parametrize("form", ["legacy", "torch_dist"])
def test_the_sample_checkpoints(tmp_path, form):
    expected = safetensors.torch.load_file(SAMPLE / "expected.safetensors")
    found = logits(convert(SAMPLE / form, tmp_path, "--saver megasp"), expected["input_ids"])
    assert_close(found, expected["logits"], rtol=0, atol=1e-4)


def test_adams_moments_are_read_where_they_are_stored_by_weight(theirs):
    folder = theirs["import", "interleaved llama"][0]
    tensors = stored(folder / "newest")
    for name in {name for _, name in tensors}:
        assert torch.equal(tensors["exp_avg", name], 2 * tensors["weight", name])
        assert torch.equal(tensors["exp_avg_sq", name], tensors["weight", name].square())
    assert [open_checkpoint(str(folder / form)).progress.updates for form in ("newest", "torch_dist")] == [2, 0]


def opened_with(folder, **args):
    """As if the save's arguments had those too."""

    def files(save):
        found = DistFiles(save)
        found.common["args"].state.update(args)
        return found

    with mock.patch.object(megatron_import, "DistFiles", files):
        return open_checkpoint(str(folder))


def test_other_optimizers_state_is_not_taken_for_masters_or_adams(theirs):
    folder, piece = theirs["import", "interleaved llama"][0] / "newest", ("final_norm.weight", (range(16),))
    master = opened_with(folder).sources["weight"](*piece)
    rounded = opened_with(folder, use_precision_aware_optimizer=True).sources["weight"](*piece)
    assert torch.equal(rounded, master.bfloat16().float())
    assert not torch.equal(rounded, master)
    assert list(opened_with(folder, optimizer="soap").sources) == ["weight"]


def test_a_run_continues_in_megatrons_own_folder(theirs, tmp_path):
    folder = shutil.copytree(theirs["import", "tied gpt, uneven stages"][0] / "torch_dist", tmp_path / "run")
    flags = "--use-checkpoint-args --mock-data --seq-length 8 --micro-batch-size 7 --train-iters 3 --eval-iters 0"
    flags += " --lr 1e-2 --lr-decay-style constant --log-interval 1 --device cpu --tensor-model-parallel-size 2"
    with pytest.warns(UserWarning, match="continues from iteration 2 with Adam's moments at zero"):
        train(words(flags, "--load", folder, "--save", folder, "--metrics-file", tmp_path / "metrics"))
    assert metrics(tmp_path / "metrics", "consumed_samples") == [21]
    assert open_checkpoint(str(folder)).progress.iteration == 3
    assert (folder / "iter_0000002/.metadata").is_file()


@pytest.mark.parametrize("form", ["torch", "torch_dist"])
def test_only_the_box_that_is_asked_for_is_read(theirs, form):
    with mock.patch.object(StoredTensor, "read", autospec=True, side_effect=StoredTensor.read) as read:
        source = open_checkpoint(str(theirs["import", "interleaved llama"][0] / form)).sources["weight"]
        source("layers.2.attention.k.weight", (range(3, 6), range(16)))
    assert sorted(len(call.args[1][0]) for call in read.call_args_list) == [1, 2]


@pytest.mark.parametrize(
    "name", [".metadata", "metadata.json", "common.pt", "__0_0.distcp", "mp_rank_01_001/model_optim_rng.pt"]
)
@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_a_damaged_file_is_named(theirs, tmp_path, capsys, name, fault):
    form = "torch" if name.startswith("mp_rank") else "torch_dist"
    folder = shutil.copytree(theirs["import", "interleaved llama"][0] / form / "iter_0000002", tmp_path / "save")
    if fault == "missing":
        (folder / name).unlink()
    else:
        os.truncate(folder / name, 100)
    assert name in refusal(capsys, "convert", "--saver megasp --load-dir", folder, "--save-dir", tmp_path / "out")


@pytest.mark.parametrize("form", ["torch", "torch_dist"])
def test_a_flipped_bit_in_a_tensor_is_found(theirs, tmp_path, capsys, form):
    folder = shutil.copytree(theirs["import", "interleaved llama"][0] / form, tmp_path / "save")
    row = stored(folder)["weight", "layers.3.mlp.up.weight"][-1].numpy().tobytes()
    (path,) = (path for path in folder.rglob("*.*") if row in path.read_bytes())
    path.write_bytes(path.read_bytes().replace(row, bytes([row[0] ^ 1]) + row[1:]))
    message = refusal(capsys, "convert", "--saver megasp --load-dir", folder, "--save-dir", tmp_path / "out")
    assert f"{path} is damaged" in message


@pytest.mark.parametrize("strays", ["config.json", "model.safetensors", "config.json adapter.safetensors"])
def test_other_files_beside_theirs_do_not_hide_them(tmp_path, strays):
    folder = export(tmp_path, f"{GPT} --mock-data", "")
    expected = open_checkpoint(str(folder)).model
    for name in strays.split():
        (folder / "release" / name).write_text("{}")
    assert open_checkpoint(str(folder)).model == expected


def test_rank_files_of_two_saves_are_refused(tmp_path, capsys):
    folder = export(tmp_path, f"{GPT} --mock-data", "--target-pipeline-parallel-size 2")
    path = folder / "release/mp_rank_00_001/model_optim_rng.pt"
    with torch.serialization.safe_globals([Namespace]):
        torch.save(torch.load(path) | {"iteration": 5}, path)
    assert "different iterations" in refusal(
        capsys, "convert", "--saver hf --load-dir", folder, "--save-dir", tmp_path / "out"
    )


def test_a_file_as_a_gpu_run_leaves_it(tmp_path):
    """bf16 views of the distributed optimizer's one buffer, each kind of extra state, and the random states."""

    def as_theirs(state):
        flat = torch.cat([tensor.flatten() for tensor in state.values()]).bfloat16()
        parts = flat.split([tensor.numel() for tensor in state.values()])
        views = OrderedDict((key, part.view_as(state[key])) for key, part in zip(state, parts, strict=True))
        for layer, extra in enumerate([None, io.BytesIO(b"scales"), torch.empty(0, dtype=torch.uint8)]):
            views[f"decoder.layers.{layer}.mlp.linear_fc2._extra_state"] = extra
        return views

    states = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
    folder = edit(export(tmp_path, f"{GPT} --mock-data"), as_theirs, states=states, params_dtype=torch.bfloat16)
    expected = {key: tensor.bfloat16() for key, tensor in stored(tmp_path / "ours").items()}
    assert_close(stored(convert(folder, tmp_path / "out", "--saver megasp")), expected, rtol=0, atol=0)


def edit(folder, weights=lambda state: state, **args):
    for path in folder.glob("release/*/*.pt"):
        with torch.serialization.safe_globals([Namespace]):
            content = torch.load(path)
        vars(content["args"]).update(args)
        torch.save(content | {"model": weights(content["model"])}, path)
    return folder


@pytest.mark.parametrize("name", ["apply_layernorm_1p", "layernorm_zero_centered_gamma"])
def test_transformer_engines_names_and_gains_around_zero(tmp_path, name):
    def as_theirs(state):
        assert "decoder.layers.0.mlp.linear_fc1.layer_norm_bias" in state
        state = {key: t - 1 if key.endswith(("norm_weight", "norm.weight")) else t for key, t in state.items()}
        return state | {"decoder.layers.0.mlp.linear_fc1._extra_state": torch.zeros(3, dtype=torch.uint8)}

    folder = export(tmp_path, f"{GPT} --qk-layernorm --mock-data", "--saver-transformer-impl transformer_engine")
    assert_close(logits(edit(folder, as_theirs, **{name: True})), logits(tmp_path / "ours"))
    assert open_checkpoint(str(folder)).progress is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts": 8}, "experts (num_experts is 8)"),
        ({"multi_latent_attention": True}, "multi-latent attention"),
        ({"rotary_interleaved": True}, "rotary_interleaved"),
        ({"position_embedding_type": "mrope"}, "position_embedding_type is 'mrope'"),
        ({"window_size": (4, 4)}, "not a causal window"),
        ({"ffn_hidden_size": 30}, "imply decoder.layers.0.mlp.linear_fc1.weight of shape [60, 20]"),
        ({"num_layers": 2}, "holds decoder.layers.2."),
        ({"weights": lambda state: state | {"adapter.weight": torch.ones(2)}}, "holds adapter.weight"),
        ({"weights": lambda state: {"language_model": state}}, "before megatron-core"),
        ({"weights": lambda state: {k: t.to(torch.float8_e4m3fn) for k, t in state.items()}}, "quantized"),
    ],
)
def test_what_we_lack_is_refused_by_name(tmp_path, capsys, change, message):
    folder = edit(export(tmp_path, f"{LLAMA} --mock-data"), **change)
    assert message in refusal(capsys, "convert", "--saver megasp --load-dir", folder, "--save-dir", tmp_path / "out")


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (LLAMA, "--saver megatron --target-tensor-parallel-size 4", "Set --target-tensor-parallel-size to 1."),
        (LLAMA, "--saver megatron --target-pipeline-parallel-size 4", "above the model's 3 layers"),
        (f"{LLAMA} --use-rope-scaling --rope-original-context 12", "--saver megatron", "rope_original_context = 12"),
        (LLAMA, "--saver hf --target-tensor-parallel-size 1", "goes with --saver megatron"),
    ],
    ids=lambda value: value[-12:],
)
def test_what_megatron_cannot_run_is_refused(tmp_path, capsys, model, flags, message):
    model = planned(words(model, "--mock-data")).model_config
    save_weights(tmp_path / "ours", model, reference.random_weights(model))
    assert message in refusal(capsys, "convert", flags, "--load-dir", tmp_path / "ours", "--save-dir", tmp_path / "out")
    assert not any(tmp_path.glob("out/*"))


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_in_a_pickle_is_run(tmp_path, capsys):
    folder = edit(export(tmp_path, f"{GPT} --mock-data"), extra=_Touches(tmp_path / "touched"))
    assert_close(logits(folder), logits(tmp_path / "ours"))
    (tmp_path / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    (tmp_path / ".metadata").write_bytes(pickle.dumps(_Touches(tmp_path / "touched")))
    assert "damaged" in refusal(capsys, "convert", "--saver hf --load-dir", tmp_path, "--save-dir", tmp_path / "out")
    assert not (tmp_path / "touched").exists()


def test_the_tokenizer_is_carried_and_tells_the_padding_apart(tmp_path):
    files = {"vocab_file": tmp_path / "v.json", "merge_file": tmp_path / "m.txt"}
    named = {"tokenizer_type": "GPT2BPETokenizer", "vocab_size": None} | {k: str(v) for k, v in files.items()}
    folder = edit(export(tmp_path, f"{GPT} --mock-data"), **named)
    with pytest.warns(UserWarning, match="all 128 rows of the embedding are kept"):
        assert open_checkpoint(str(folder)).model.vocab_size == 128
    files["vocab_file"].write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    files["merge_file"].write_text("a b")
    convert(folder, tmp_path / "again", "--saver megatron")
    assert (
        f"--vocab-file {tmp_path}/again/release/tokenizer/vocab.json"
        in (tmp_path / "again/megatron_flags.txt").read_text()
    )
    files["vocab_file"].unlink()
    moved = open_checkpoint(str((tmp_path / "again").rename(tmp_path / "moved")))
    assert moved.model.vocab_size == 4
    assert build_tokenizer(moved.tokenizer).encode("aba") == [2, 0]


@pytest.mark.parametrize(
    "args",
    [
        {"make_vocab_size_divisible_by": 8},
        {"tokenizer_special_tokens": ["<tool>"]},
        {"tokenizer_type": "SentencePieceTokenizer", "legacy_tokenizer": True},
    ],
)
def test_trained_rows_are_not_cut_off_as_padding(tmp_path, args):
    named = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(tmp_path), "vocab_size": None}
    folder = edit(export(tmp_path, f"{GPT} --mock-data"), **named | args)
    with (
        mock.patch.object(megatron_import, "build_tokenizer", return_value=Namespace(vocab_size=4)),
        pytest.warns(UserWarning, match="more ids than the 4"),
    ):
        assert open_checkpoint(str(folder)).model.vocab_size == 128


def test_a_last_stage_whose_copy_of_the_embedding_differs_keeps_it(tmp_path):
    def change_last_row(state):
        if "output_layer.weight" in state:
            state["output_layer.weight"][VOCAB - 1, -1] += 1
        return state

    folder = export(tmp_path, f"{GPT} --mock-data", "--target-pipeline-parallel-size 2")
    assert open_checkpoint(str(folder)).model.tied
    with pytest.warns(UserWarning, match="both are kept, untied"):
        weights = stored(edit(folder, change_last_row))
    difference = weights["weight", "head.weight"] - weights["weight", "embedding.weight"]
    assert difference.nonzero().tolist() == [[VOCAB - 1, 19]]


def test_conversion_shows_progress_and_refuses_to_overflow(tmp_path, capsys):
    folder = export(tmp_path, f"{GPT} --mock-data")
    assert "converting: 100%" in capsys.readouterr().err
    edit(folder, lambda state: {key: 1e6 * tensor for key, tensor in state.items()})
    flags = words("--saver megasp --dtype fp16 --load-dir", folder, "--save-dir", tmp_path / "out")
    assert "too large for fp16" in refusal(capsys, "convert", flags)
