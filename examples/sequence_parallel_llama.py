"""Fine-tune an unmodified `transformers` Llama under DDP, with each sequence sharded over several ranks.

    torchrun --nproc-per-node 4 examples/sequence_parallel_llama.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt

Here two ranks share each sequence, and the two pairs read different ones. Only attention sees across tokens, so
the model needs just two things: an attention wrapped in Ulysses' all-to-alls, and its shard's true positions.
"""

import argparse
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from megasp import sequence as sp


@sp.sequence_parallel_wrapper
def causal_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # [b, s, heads, d] -> [b, heads, s, d]
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, **options).transpose(1, 2)


def sharded_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, dropout: float, **more: Any
) -> tuple[Tensor, None]:
    """`transformers` makes no mask for an attention that it does not know. So pad samples only at their ends."""
    if more.get("sliding_window") or more.get("softcap"):
        raise ValueError(
            "This model's attention has a sliding window or a softcap. Add that to causal_attention first."
        )
    return causal_attention(*(x.transpose(1, 2) for x in (q, k, v)), scale=scaling, dropout_p=dropout), None


transformers.AttentionInterface.register("sharded", sharded_attention)


def sharded_loss(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
    """The mean loss of all ranks' scored tokens. `labels` is already shifted: a shard could not do that."""
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    ids, labels, positions = (sp.split_for_sequence_parallel(x, dim=1) for x in (ids, labels, positions))
    logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits
    mean = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    return sp.reduce_sequence_parallel_loss(mean, (labels >= 0).sum(), dist.group.WORLD)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--sequence-parallel-size", type=int, default=2)
    parser.add_argument("--seq-length", type=int, default=255)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save", type=Path, help="a folder for the result")
    args = parser.parse_args()

    sp.init_sequence_parallel(args.sequence_parallel_size)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text("utf-8-sig"), verbose=False).input_ids)
    samples = TensorDataset(tokens.unfold(0, args.seq_length + 1, args.seq_length))
    loader = DataLoader(samples, batch_size=2, sampler=sp.SequenceParallelSampler(samples, seed=0))

    load = transformers.AutoModelForCausalLM.from_pretrained
    llama = load(args.model, attn_implementation="sharded", dtype=torch.float32).to(device).train()
    model = DistributedDataParallel(llama) if dist.is_initialized() else llama
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    first_rank = not dist.is_initialized() or dist.get_rank() == 0
    for step, (batch,) in enumerate(islice(loader, args.steps), start=1):
        loss = sharded_loss(model, batch[:, :-1].to(device), batch[:, 1:].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if first_rank:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    if args.save and first_rank:
        llama.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
