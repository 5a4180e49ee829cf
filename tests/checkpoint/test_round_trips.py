"""A Hugging Face model that goes through megasp changes in nothing but its weights."""

import json
import shutil
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from support import GPT, LLAMA, refusal, stored, words
from tiers import every_other
from tokenizer_folders import SIZE, TEXTS, byte_pairs, file_sets, gpt2_files, sentencepiece_model, write_files
from torch.testing import assert_close

from megasp.checkpoint import streams
from megasp.checkpoint.formats import open_checkpoint
from megasp.checkpoint.native.folder import write_save
from megasp.cli.main import main
from megasp.comm.control import Control
from megasp.comm.group import Group
from megasp.data.tokenizers.build import build_tokenizer
from megasp.families.registry import families
from megasp.generation import Sampler
from megasp.layout.boxes import Piece, whole

FILE_SETS = file_sets() | {"no tokenizer": ({}, "mistral"), "tekken": ({"tekken.json": {"config": {}}}, "mistral")}
FAMILIES_OF_SETS = {family for _, family in FILE_SETS.values()}
ROWS = SIZE + 8
IDS = torch.arange(5, 5 + 16 * 23, 23)[None]
RUN = "--mock-data --seq-length 8 --micro-batch-size 1 --train-iters 1 --lr 1e-3 --eval-iters 0 --device cpu"
_SHAPE = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 16}
_SHAPE |= {"vocab_size": ROWS, "initializer_range": 0.5, "bos_token_id": None, "eos_token_id": [0, 7]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
_GROUPS = _EXPERTS | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_WITH_EXPERTS = dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss"), _EXPERTS)
_WITH_EXPERTS |= {"glm4_moe": _GROUPS, "deepseek_v3": _GROUPS | {"num_key_value_heads": 2, "q_lora_rank": 8}}


def save_model(folder, family="llama", **settings):
    shape = _SHAPE if family == "gpt2" else _SHAPE | {"intermediate_size": 12, "num_key_value_heads": 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | _WITH_EXPERTS.get(family, {}) | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **keys):
    """A key that is `...` is removed."""
    path.write_text(json.dumps({key: value for key, value in (read_json(path) | keys).items() if value is not ...}))


def edit_weights(folder, change):
    tensors = {key: t.clone() for key, t in safetensors.torch.load_file(folder / "model.safetensors").items()}
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def convert(source, saver, flags=""):
    target = source.with_name(f"{source.name}-{saver}")
    assert main("convert", words("--load-dir", source, "--save-dir", target, "--saver", saver, flags)) == 0
    return target


def fine_tune(source, *flags):
    run = source.with_name("run")
    argv = words(RUN, "--use-checkpoint-args --pretrained-checkpoint", source, "--save", run, *flags)
    assert main("train", argv) == 0
    return run


def other_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".safetensors")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@torch.no_grad()
def logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


def traits(folder):
    config = transformers.AutoConfig.from_pretrained(folder).to_dict() | {"_name_or_path": ""}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    generation = transformers.GenerationConfig.from_pretrained(folder)
    return config, generation, tokenizer.special_tokens_map, tokenizer.chat_template, tokenizer(TEXTS).input_ids


@pytest.mark.parametrize(
    ("name", "family"),
    [(name, family) for name, (_, family) in FILE_SETS.items()]
    + [("numbered tokens", family.model_type) for family in families() if family.model_type not in FAMILIES_OF_SETS],
)
def test_every_family_and_every_set_of_files_comes_back(tmp_path, name, family):
    files, _ = FILE_SETS[name]
    # Without its window, a Mistral computes what a Llama does.
    settings = {"sliding_window": None} if family in FAMILIES_OF_SETS else {"pad_token_id": 1}
    if family in ("glm4_moe", "deepseek_v3"):  # Their default config claims a layer that `save_pretrained` lacks.
        settings["num_mtp_layers"] = 0
    if family == "gemma4_text":  # As in the published models, both tables have a row for each token.
        settings["vocab_size_per_layer_input"] = ROWS
    source = write_files(save_model(tmp_path / "source", family, own_key={"a": [1]}, **settings), files)
    write_files(source, {"generation_config.json": {"eos_token_id": [3, 0, 9], "do_sample": True, "top_p": 0.5}})
    export = convert(convert(source, "megasp"), "hf")
    assert other_files(export) == other_files(source)
    if name not in ("no tokenizer", "tekken"):
        assert traits(export) == traits(source)


@pytest.mark.parametrize("name", ["numbered tokens", "llama sentencepiece", "no tokenizer"])
def test_the_way_through_megatron_loses_nothing_either(tmp_path, name):
    source = write_files(save_model(tmp_path / "source", "mistral", sliding_window=None), FILE_SETS[name][0])
    export = convert(convert(source, "megatron"), "hf")
    assert other_files(export) == other_files(source)
    assert torch.equal(logits(export), logits(source))


@pytest.mark.parametrize(
    ("name", "flags"),
    every_other(
        [
            ("numbered tokens", ""),
            ("numbered tokens", "--tokenizer-type HuggingFaceTokenizer --tokenizer-model {}"),
            ("llama sentencepiece", f"--tokenizer-type NullTokenizer --vocab-size {ROWS}"),
            ("no tokenizer", f"--tokenizer-type NullTokenizer --vocab-size {ROWS} --hidden-dropout 0.1"),
        ]
    ),
)
def test_training_and_resuming_keep_the_files(tmp_path, name, flags):
    source = write_files(save_model(tmp_path / "source", "mistral", sliding_window=None), FILE_SETS[name][0])
    run = fine_tune(source, flags.format(source))
    fine_tune(source, "--train-iters 2 --load", run)
    assert other_files(convert(run, "hf")) == other_files(source)


def test_a_run_with_a_folders_sentencepiece_model_exports_its_ids_without_the_folders_bos(tmp_path):
    source = write_files(save_model(tmp_path / "source", "mistral"), FILE_SETS["llama sentencepiece"][0])
    run = fine_tune(source, "--tokenizer-type SentencePieceTokenizer --tokenizer-model", source / "tokenizer.model")
    export, ours = convert(run, "hf"), build_tokenizer(open_checkpoint(str(run)).tokenizer)
    texts = [text for text in TEXTS if "<" not in text]  # SentencePiece reads no special tokens in a text.
    assert transformers.AutoTokenizer.from_pretrained(export)(texts).input_ids == list(map(ours.encode, texts))
    assert (export / "config.json").read_bytes() == (source / "config.json").read_bytes()


def test_a_folder_without_a_tokenizer_gains_none(tmp_path, capsys):
    imported = convert(save_model(tmp_path / "source"), "megasp")
    assert "--tokenizer-type is required" in refusal(capsys, "generate", "--load", imported)


def test_only_what_a_run_changes_is_changed_in_the_config(tmp_path):
    source = write_files(save_model(tmp_path / "source", "qwen3", rope_theta=50.0), FILE_SETS["qwen merges"][0])
    export = convert(fine_tune(source, "--rotary-base 900 --max-position-embeddings 32"), "hf", "--dtype bf16")
    before, after = (transformers.AutoConfig.from_pretrained(folder).to_dict() for folder in (source, export))
    assert {key: value for key, value in after.items() if before.get(key) != value} == {
        "_name_or_path": str(export),
        "dtype": "bfloat16",
        "max_position_embeddings": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 900.0},
    }


def test_a_stated_type_that_was_never_the_stored_one_stays(tmp_path):
    source = save_model(tmp_path / "source")
    edit_json(source / "config.json", dtype=..., torch_dtype="float16")
    assert other_files(convert(source, "hf")) == other_files(source)


@pytest.mark.parametrize(
    ("name", "ends"), [("numbered tokens", [0, 7]), ("older files", [0, 7, SIZE]), ("bare sentencepiece", 2)]
)
def test_another_tokenizer_keeps_the_end_ids_that_still_mean_the_same(tmp_path, name, ends):
    source = write_files(save_model(tmp_path / "source", own_key=1), FILE_SETS["named tokens"][0])
    other = write_files(tmp_path / "other", FILE_SETS[name][0])
    flags = "--no-load-tokenizer --tokenizer-type HuggingFaceTokenizer --tokenizer-model"
    export = convert(fine_tune(source, flags, other), "hf")
    config, generation = read_json(export / "config.json"), read_json(export / "generation_config.json")
    assert (config["own_key"], config["eos_token_id"], generation["eos_token_id"]) == (1, ends, ends)
    before, after = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (other, export))
    assert after(TEXTS).input_ids == before(TEXTS).input_ids


@pytest.mark.parametrize(
    ("flags", "family"),
    [
        (f"{GPT} --tokenizer-type SentencePieceTokenizer --tokenizer-model {{0}}/tokenizer.model", "gpt2"),
        (
            f"{LLAMA} --tokenizer-type GPT2BPETokenizer --vocab-file {{0}}/vocab.json --merge-file {{0}}/merges.txt",
            "llama",
        ),
        (
            f"{LLAMA} --add-qkv-bias --tokenizer-type SentencePieceTokenizer --tokenizer-model {{0}}/tokenizer.model",
            "llama",
        ),
        (f"{LLAMA} --add-qkv-bias --tokenizer-type HuggingFaceTokenizer --tokenizer-model {{0}}/qwen", "qwen2"),
    ],
    ids=["gpt2", "llama", "qwen2 as llama", "qwen2"],
)
def test_a_model_from_flags_exports_the_tokenizer_that_it_trained_with(tmp_path, flags, family):
    write_files(tmp_path, gpt2_files() | {"tokenizer.model": sentencepiece_model()})
    write_files(tmp_path / "qwen", FILE_SETS["qwen merges"][0] | {"config.json": {"model_type": "qwen3"}})
    run = tmp_path / "run"
    argv = words(flags.format(tmp_path), RUN, f"--hidden-size 24 --vocab-size {ROWS} --save", run)
    assert main("train", argv) == 0
    export, ours = convert(run, "hf"), build_tokenizer(open_checkpoint(str(run)).tokenizer)
    assert transformers.AutoTokenizer.from_pretrained(export)(TEXTS).input_ids == list(map(ours.encode, TEXTS))
    config = read_json(export / "config.json")
    assert (config["model_type"], config["bos_token_id"], config["eos_token_id"]) == (family, ours.bos, ours.eos)
    assert_close(our_logits(run), logits(export))


def test_an_export_from_which_auto_tokenizer_would_get_other_ids_needs_a_choice(tmp_path, capsys):
    """With a window, a qwen2 model cannot be written as a llama."""
    write_files(tmp_path, gpt2_files() | {"tokenizer.model": sentencepiece_model()})
    flags = "--add-qkv-bias --window-size 3,0 --tokenizer-type SentencePieceTokenizer --tokenizer-model"
    run = tmp_path / "run"
    assert (
        main("train", words(LLAMA, RUN, flags, tmp_path / "tokenizer.model", f"--vocab-size {ROWS} --save", run)) == 0
    )
    message = refusal(capsys, "convert", "--saver hf --load-dir", run, "--save-dir", tmp_path / "refused")
    assert "--no-check-tokenizer" in message
    export, ours = convert(run, "hf", "--no-check-tokenizer"), build_tokenizer(open_checkpoint(str(run)).tokenizer)
    assert transformers.PreTrainedTokenizerFast.from_pretrained(export)(TEXTS).input_ids == list(
        map(ours.encode, TEXTS)
    )


def our_logits(folder):
    checkpoint = open_checkpoint(str(folder))
    sampler = Sampler(checkpoint.model, checkpoint.sources["weight"], torch.device("cpu"), torch.float32)
    return sampler.logits(IDS.T).transpose(0, 1)


def test_generation_stops_at_every_end_id(tmp_path, capsys):
    source = write_files(save_model(tmp_path / "source", vocab_size=SIZE), FILE_SETS["published gpt2"][0])
    model, prompt = transformers.AutoModelForCausalLM.from_pretrained(source), byte_pairs().encode("the").ids
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0].tolist()
    write_files(source, {"generation_config.json": {"eos_token_id": [0, ids[-1]]}})
    assert main("generate", words("--temperature 0 --prompt the --load", convert(source, "megasp"))) == 0
    assert capsys.readouterr().out.endswith(f"\n{byte_pairs().decode(ids[: ids.index(ids[-1])])}\n")


def _head_only(tensors, embedding):
    tensors["lm_head.weight"] = tensors.pop(embedding)


def _both(tensors, embedding):
    tensors["lm_head.weight"] = tensors[embedding].clone()


def _last_element_differs(tensors, embedding):
    _both(tensors, embedding)
    tensors["lm_head.weight"][-1, -1] += 1


@pytest.mark.parametrize(("store", "tied"), [(_head_only, True), (_both, True), (_last_element_differs, False)])
@pytest.mark.parametrize(
    ("family", "key"), [("gpt2", "transformer.wte.weight"), ("llama", "model.embed_tokens.weight")]
)
def test_tied_weights_stored_in_any_way(tmp_path, capsys, family, key, store, tied):
    source = save_model(tmp_path / "source", family, tie_word_embeddings=True)
    edit_weights(source, lambda tensors: store(tensors, key))
    with mock.patch.object(streams, "_SLAB_ELEMENTS", 100):
        export = convert(source, "hf")
    assert ("both are kept, untied" in capsys.readouterr().err) != tied
    assert read_json(export / "config.json") == read_json(source / "config.json") | {"tie_word_embeddings": tied}
    assert torch.equal(logits(export), logits(source))


WINDOW = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ...}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", WINDOW | {"max_window_layers": 2}),
        ("qwen2", WINDOW | {"max_window_layers": 0}),
        ("qwen2", WINDOW | {"max_window_layers": 1, "sliding_window": 16}),
        ("qwen2", WINDOW | {"max_window_layers": 0, "use_sliding_window": False}),
        ("qwen3", WINDOW | {"max_window_layers": 0, "sliding_window": None}),
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention"] * 2}),
        ("llama", WINDOW | {"activation_function": "relu", "pretraining_tp": 2, "initializer_range": 0.0}),
        ("llama", {"max_position_embeddings": ..., "rms_norm_eps": ..., "head_dim": None}),
        ("llama", {"rope_parameters": ..., "rope_scaling": {"type": "linear", "factor": 1.0}}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 1.0, "rope_theta": 50.0}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0}}),
        (
            "llama",
            {"rope_scaling": {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 2.0}},
        ),
        ("gpt2", {"hidden_act": "gelu", "reorder_and_upcast_attn": True, "activation_function": "gelu_python"}),
        ("gpt2", {"n_head": ..., "num_attention_heads": 4, "use_sliding_window": True}),
    ],
    ids=str,
)
def test_settings_are_read_as_transformers_reads_them(tmp_path, family, settings):
    source = save_model(tmp_path / "source", family)
    edit_json(source / "config.json", **settings)
    assert_close(our_logits(source), logits(source), rtol=1e-4, atol=1e-4)
    assert other_files(convert(source, "hf")) == other_files(source)


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "own.safetensors.index.json"])
def test_a_hub_models_shards_may_have_any_names(tmp_path, index):
    source = write_files(save_model(tmp_path / "source"), FILE_SETS["numbered tokens"][0])
    hub = shutil.copytree(source, tmp_path / "hub", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    shards = ["model.safetensors-00001-of-00002.safetensors", "weights/part[2].safetensors"]
    weight_map = {key: shards[number % 2] for number, key in enumerate(tensors)}
    for shard in shards:
        write_files(hub, {shard: safetensors.torch.save({k: t for k, t in tensors.items() if weight_map[k] == shard})})
    write_files(hub, {index: {"weight_map": weight_map}, "consolidated.safetensors": b"", "onnx/config.json": b""})
    if index.startswith("own"):
        edit_json(hub / "config.json", transformers_weights=index)
    cache = tmp_path / "commit"

    def download(name, revision, allow_patterns):
        listed = [str(path.relative_to(hub)) for path in hub.rglob("*.*")]
        wanted = huggingface_hub.utils.filter_repo_objects(listed, allow_patterns=allow_patterns)
        return write_files(cache, {file: (hub / file).read_bytes() for file in wanted})

    with mock.patch.object(huggingface_hub, "snapshot_download", download):
        assert main("convert", words("--load-dir someone/model --saver hf --save-dir", tmp_path / "export")) == 0
    assert torch.equal(logits(tmp_path / "export"), logits(source))
    assert other_files(tmp_path / "export").keys() == other_files(source).keys()
    assert not (cache / "consolidated.safetensors").exists()
    assert not (cache / "onnx").exists()


@pytest.mark.parametrize("flags", ["", "--tokenizer-type HuggingFaceTokenizer --tokenizer-model {}"])
def test_added_tokens_may_lie_beyond_the_embedding(tmp_path, capsys, flags):
    source = write_files(save_model(tmp_path / "source", vocab_size=SIZE), FILE_SETS["named tokens"][0])
    assert main("generate", words("--prompt the --max-new-tokens 2 --load", source, flags.format(source))) == 0
    assert "no embedding for the added tokens <image>, <turn>, <call>," in capsys.readouterr().err
    assert "holds the token [PAD]" in refusal(capsys, "generate", "--prompt the[PAD] --load", source)
    assert other_files(convert(convert(source, "megatron"), "hf")) == other_files(source)
    run = fine_tune(source, flags.format(source))
    assert "get 4 more rows" in capsys.readouterr().err
    assert main("generate", words("--prompt the<call> --max-new-tokens 2 --load", run)) == 0


def test_a_checkpoint_that_records_no_origin_still_opens_and_exports(tmp_path):
    """Its model was given no rows for tokens that only tokenizer_config.json lists."""
    source = write_files(save_model(tmp_path / "source", vocab_size=SIZE), FILE_SETS["numbered tokens"][0])
    checkpoint = open_checkpoint(str(source))
    files = {name: (source / name).read_bytes() for name in ("tokenizer.json", "tokenizer_config.json")}
    tokenizer = SimpleNamespace(kind="HuggingFaceTokenizer", vocab_size=SIZE, files=files)
    pieces = [(Piece(name, whole(t.shape)), t) for (_, name), t in stored(source).items()]
    control = Control.of(Group(), torch.device("cpu"))
    write_save(tmp_path / "old", control, {"weight": pieces}, checkpoint.model, tokenizer)
    export = convert(fine_tune(tmp_path / "old"), "hf")
    before, after = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (source, export))
    assert after(TEXTS).input_ids == before(TEXTS).input_ids


def test_ordinary_tokens_may_not(tmp_path, capsys):
    source = write_files(save_model(tmp_path / "source", vocab_size=SIZE - 1), FILE_SETS["named tokens"][0])
    assert f"the model has only {SIZE - 1}" in refusal(capsys, "train", RUN, "--use-checkpoint-args --load", source)
