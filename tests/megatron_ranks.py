"""megatron-core's GPT model on gloo ranks: it writes checkpoints for us to import, and loads our exports."""

import contextlib
import dataclasses
import queue
import types
import warnings
import zlib
from argparse import Namespace

import torch
import torch.distributed as dist
import torch.nn.functional as F


def run_without_a_gpu():
    warnings.simplefilter("ignore")
    torch._dynamo.config.disable = True
    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda *_: None
    torch.Tensor.cuda = lambda self, *_, **__: self
    ones = torch.ones
    torch.ones = lambda *sizes, **options: ones(*sizes, **options | {"device": "cpu"})
    from megatron.core import tensor_parallel

    tensor_parallel.get_cuda_rng_tracker = lambda: types.SimpleNamespace(fork=contextlib.nullcontext)


def build(args):
    """This rank's model chunks, from arguments as Megatron-LM stores them."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    tp, pp = args["tensor_model_parallel_size"], args["pipeline_model_parallel_size"]
    chunks = args.get("virtual_pipeline_model_parallel_size")
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, chunks, create_gloo_process_groups=False)
    fields = {field.name: args[field.name] for field in dataclasses.fields(TransformerConfig) if field.name in args}
    fields |= {
        "num_query_groups": args["num_query_groups"] if args["group_query_attention"] else None,
        "gated_linear_unit": args["swiglu"],
        "activation_func": F.silu if args["swiglu"] else F.gelu,
        "bias_activation_fusion": not args["swiglu"] and args["bias_gelu_fusion"],
        "num_layers_in_first_pipeline_stage": args.get("decoder_first_pipeline_num_layers"),
        "num_layers_in_last_pipeline_stage": args.get("decoder_last_pipeline_num_layers"),
    }
    config = TransformerConfig(**fields, use_cpu_initialization=True, pipeline_dtype=torch.float32)
    spec = get_gpt_layer_local_spec(normalization=config.normalization, qk_layernorm=config.qk_layernorm)
    stage = dist.get_rank() // tp
    return [
        GPTModel(
            config,
            spec,
            args["padded_vocab_size"],
            args["max_position_embeddings"],
            pre_process=stage == 0 and chunk == 0,
            post_process=stage == pp - 1 and chunk == (chunks or 1) - 1,
            parallel_output=False,
            share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
            position_embedding_type=args["position_embedding_type"],
            rotary_base=args["rotary_base"],
            rotary_percent=args["rotary_percent"],
            rope_scaling=args.get("use_rope_scaling", False),
            vp_stage=chunk if chunks else None,
        ).eval()
        for chunk in range(chunks or 1)
    ]


@torch.no_grad()
def logits(models, ids):
    tp, pp = models[0].config.tensor_model_parallel_size, models[0].config.pipeline_model_parallel_size
    length, passed = ids.shape[1], [None]
    behind = torch.arange(length)[:, None] - torch.arange(length)
    hidden = (behind < 0) | (behind > (models[0].config.window_size or [length])[0])
    for model in models:
        for stage in range(pp):
            if stage == dist.get_rank() // tp:
                model.set_input_tensor(passed[0])
                passed = [model(ids, torch.arange(length).expand_as(ids), hidden[None, None])]
            dist.broadcast_object_list(passed, stage * tp)
    return passed[0]


def rank_file(folder, args):
    stage, rank = divmod(dist.get_rank(), args["tensor_model_parallel_size"])
    suffix = f"_{stage:03d}" if args["pipeline_model_parallel_size"] > 1 else ""
    return folder / f"mp_rank_{rank:02d}{suffix}" / "model_optim_rng.pt"


@torch.no_grad()
def randomize(models, args):
    """Copies of a parameter get equal values, and nothing else does."""
    tp_rank = dist.get_rank() % args["tensor_model_parallel_size"]
    for model in models:
        for name, parameter in model.named_parameters():
            if name.startswith("decoder.layers."):
                name += str(model.decoder.layers[int(name.split(".")[2])].layer_number)
            if name == "output_layer.weight" and model.share_embeddings_and_output_weights:
                name = "embedding.word_embeddings.weight"
            cut = any(part in name for part in ("linear_qkv", "linear_fc1", "word", "output", "proj.w", "fc2.w"))
            torch.manual_seed(zlib.crc32(name.encode()) + tp_rank * cut)
            parameter.normal_(float("norm.weight" in name), 0.2)


def write(root, args, ids):
    """Save one model as `torch`, as `torch_dist`, and as the newest `torch_dist` with an optimizer. Returns its logits.

    There only the masters have the weights unrounded. The first moments are twice those, and the second their squares.
    """
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing import optimizer
    from megatron.core.transformer.enums import AttnBackend

    randomize(models := build(args), args)
    common = {"args": Namespace(**args, attention_backend=AttnBackend.auto), "iteration": 2}
    named = {f"model{number}" if len(models) > 1 else "model": model for number, model in enumerate(models)}
    for form in ("torch", "torch_dist", "newest"):
        (root / form / "iter_0000002").mkdir(parents=True, exist_ok=True)
    (path := rank_file(root / "torch/iter_0000002", args)).parent.mkdir()
    torch.save(common | {name: model.state_dict_for_save_checkpoint() for name, model in named.items()}, path)

    def sharded():
        return {name: model.sharded_state_dict() for name, model in named.items()}

    dist_checkpointing.save(common | sharded(), str(root / "torch_dist/iter_0000002"))
    parameters = [parameter for model in models for parameter in model.parameters()]
    masters, expected = [parameter.detach().clone() for parameter in parameters], logits(models, ids)
    for parameter in parameters:
        parameter.data.copy_(parameter.bfloat16())
    state = {n: {"param": p, "exp_avg": 2 * p, "exp_avg_sq": p.square()} for n, p in enumerate(masters)}
    adam, newest = {"state": state, "param_groups": []}, sharded()
    optimizer.optim_state_to_sharding_state(adam, optimizer.get_param_id_to_sharded_param_map(newest, parameters))
    newest["common_state"] = dist_checkpointing.mapping.ShardedObject(
        "common_state", common, (1,), (0,), dist.get_rank()
    )
    dist_checkpointing.save(newest | {"optimizer": adam}, str(root / "newest/iter_0000002"))
    if dist.get_rank() == 0:
        (root / "newest/iter_0000002/common.pt").unlink()
    return expected


def load(root, ids):
    """The logits of an export."""
    with torch.serialization.safe_globals([Namespace]):
        args = vars(torch.load(min(root.glob("release/mp_rank_*/*.pt")))["args"])
        (model,) = build(args)
        model.load_state_dict(torch.load(rank_file(root / "release", args), mmap=True)["model"], strict=True)
    return logits([model], ids)


def write_and_load(imports, exports, ids):
    run_without_a_gpu()
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._results_queue = queue.Queue()  # Their own needs a process, which would outlive the rank.
    written = {root: write(root, args, ids) for root, args in imports.items()}
    return written | {root: load(root, ids) for root in exports}
