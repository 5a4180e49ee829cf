"""What ragged chats and their trees ask of the compiler and of the host."""

import json
import random
import re
from unittest import mock

import pytest
import transformers
from chats import LINES, assistant, hf_tokenizer, user, write_chats
from rehearsals import LLAMA, rehearse, totals
from support import words
from test_reserved import promised
from torch._dynamo.utils import counters

from megasp.engine.batches import MicroBatches
from megasp.engine.runner import StageRunner

pytestmark = pytest.mark.timeout(1200)

MODEL = LLAMA.replace("--mock-data --tokenizer-type NullTokenizer", "")
MODEL += """ --bf16 --sft --hidden-size 1024 --ffn-hidden-size 2048 --num-attention-heads 16 --num-query-groups 4
--vocab-size 1024 --seq-length 8192 --micro-batch-size 1"""
EXPERTS = "--num-experts 8 --moe-ffn-hidden-size 256 --moe-router-topk 2 --moe-aux-loss-coeff 0.01 --qk-layernorm"
SINKS = "--softmax-type learnable --window-size 127,0 --window-attn-skip-freq 2"


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """The flags for conversations of log-normal lengths, each with one of three system prompts."""
    folder, rng = tmp_path_factory.mktemp("chats"), random.Random(0)

    def text(lines):
        return " ".join(rng.choices(LINES, k=min(int(lines * rng.lognormvariate(0, 0.9)) + 1, 150)))

    prompts = [{"role": "system", "content": " ".join(rng.choices(LINES, k=lines))} for lines in (5, 15, 40)]
    rows = [[rng.choice(prompts), user(text(5)), assistant(text(15))] for _ in range(500)]
    hf_tokenizer().save_pretrained(folder)
    data = write_chats(folder / "chats.jsonl", rows)
    return f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder} --train-data-path {data}"


def _print_steps():
    """Have the rank print what each step's forward and backward passes were, and what they cost."""
    take, forward_backward, batches = MicroBatches.take, StageRunner.forward_backward, []

    def noting(self):
        batches.append(take(self))
        return batches[-1]

    def counted(*arguments, **options):
        batches.clear()
        before, result = totals(), forward_backward(*arguments, **options)
        step = {name: count - before[name] for name, count in totals().items()}
        step |= {"lengths": [batch.seq_length for batch in batches], "trees": sum(bool(b.parents) for b in batches)}
        print("passes:", json.dumps(step | {"graphs": counters["stats"]["unique_graphs"]}))
        return result

    mock.patch.object(MicroBatches, "take", noting).start()
    mock.patch.object(StageRunner, "forward_backward", counted).start()


def steps_of(*flags, model=MODEL):
    rank, *_ = rehearse(model, *flags, prepare=_print_steps)
    assert "falls back" not in rank.log
    return [json.loads(line) for line in re.findall("passes: (.*)", rank.log)]


@pytest.mark.parametrize("flags", ["", EXPERTS], ids=["dense", "experts"])
def test_ragged_chats_compile_nothing_after_the_first_step(chats, flags):
    steps = steps_of(chats, flags, "--num-layers 1 --global-batch-size 3 --train-iters 200")
    lengths = {length for step in steps for length in step["lengths"]}
    print(len(lengths), "lengths; graphs after each of the first steps:", [step["graphs"] for step in steps[:20]])
    assert len(steps) == 200
    assert len(lengths) > 2
    assert sum(bool(step["trees"]) for step in steps) > 100  # A step that would save too little is only packed.
    assert 0 < steps[0]["graphs"] == steps[-1]["graphs"]
    assert len({step["syncs"] for step in steps[20:]}) == 1  # Nothing is tuned either.


@pytest.mark.parametrize(
    "flags",
    ["", SINKS, "--context-parallel-size 4", "--context-parallel-size 2 --cp-comm-type a2a"],
    ids=["one GPU", "sinks and windows", "ring", "Ulysses"],
)
def test_a_layer_on_trees_takes_few_more_launches_than_on_packed_rows(chats, flags):
    def layer(sharing):
        """Count the launches that a layer adds to a micro-batch, over all steps but the first."""
        common = chats, flags, sharing, "--global-batch-size 1 --train-iters 6"
        few, many = (steps_of(*common, "--num-layers", layers)[1:] for layers in (2, 4))
        assert all(bool(step["trees"]) != bool(sharing) for step in many)
        assert [step["syncs"] for step in few] == [step["syncs"] for step in many]
        added = sum(step["launches"] for step in many) - sum(step["launches"] for step in few)
        return added / (2 * sum(len(step["lengths"]) for step in many))

    on_trees, on_packed_rows = layer(""), layer("--no-prefix-sharing")
    print(f"launches of a layer: {on_trees} on trees, {on_packed_rows} on packed rows")
    assert on_trees <= 1.25 * on_packed_rows


@pytest.mark.parametrize(
    "widths",
    [
        "--hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --num-query-groups 8",
        "--hidden-size 1024 --ffn-hidden-size 3072 --num-attention-heads 16 --num-query-groups 8 --kv-channels 128",
    ],
    ids=["Llama 3 8B", "Qwen3 0.6B"],
)
def test_short_branches_on_a_long_prefix_fit_the_estimate(tmp_path, widths):
    rng = random.Random(0)
    prompt = {"role": "system", "content": " ".join(rng.choices(LINES, k=150))}
    rows = [[prompt, user(str(number)), assistant(" ".join(rng.choices(LINES, k=12)))] for number in range(150)]
    hf_tokenizer().save_pretrained(tmp_path)
    flags = f"""{widths} --tokenizer-type HuggingFaceTokenizer --tokenizer-model {tmp_path} --num-layers 2
    --train-data-path {write_chats(tmp_path / "chats.jsonl", rows)} --seq-length 32768 --global-batch-size 12
    --train-iters 1 --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"""
    (rank,), (peak,) = rehearse(MODEL, flags), promised(words(MODEL, flags))
    computed, trained = map(int, re.search(r"computed for trained: (\d+) for (\d+)", rank.log).groups())
    print(f"reserved {rank.reserved >> 20}, promised {peak / 2**20:.0f} MiB; {computed} tokens for {trained}")
    assert trained > 8 * computed > 8 * 30000
    assert rank.reserved <= peak


@pytest.mark.parametrize(("family", "masks"), [("starcoder2", 0), ("gemma2", 2)], ids=["our attention", "dense masks"])
def test_trees_add_no_sync_to_the_layers_of_transformers(chats, tmp_path, family, masks):
    """On a row of one sequence, the library waits once for each of its masks, to search the positions."""
    # Its MLP outweighs its attention. Otherwise sharing would not pay under a dense mask.
    sizes = {"hidden_size": 256, "intermediate_size": 8192, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, vocab_size=len(hf_tokenizer()), eos_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    hf_tokenizer().save_pretrained(tmp_path)
    flags = f"""--pretrained-checkpoint {tmp_path} --use-checkpoint-args --model-impl transformers --bf16 --sft
    --seq-length 8192 --micro-batch-size 1 --global-batch-size 1 --train-iters 6 --eval-iters 0 --no-compile --lr 1"""
    steps = steps_of("--train-data-path", chats.split()[-1], model=flags)[1:]
    assert any(step["trees"] for step in steps)
    assert all(step["syncs"] <= masks * (len(step["lengths"]) - step["trees"]) for step in steps), steps
