"""A small non-causal transformer over [batch, frames, patches, hidden] that switches its sharded axis.

    torchrun --nproc-per-node 2 examples/sequence_parallel_video.py

Spatial attention needs all patches of a frame, so the ranks shard the frames. Temporal attention needs all
frames of a patch, so they shard the patches. One all-to-all switches, and attention itself never communicates.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from megasp import sequence as sp

FRAMES, PATCHES = 1, 2  # Axes.
SHAPE = (2, 7, 9, 12)  # Clips, frames, patches, and pixels of a patch. None has to divide by the ranks.


def encoder_layer(hidden: int) -> nn.Module:
    return nn.TransformerEncoderLayer(
        hidden, nhead=4, dim_feedforward=2 * hidden, dropout=0, batch_first=True, norm_first=True
    )


class Block(nn.Module):
    """Spatial and then temporal attention. It takes and returns a shard of the frames."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.spatial = encoder_layer(hidden)
        self.temporal = encoder_layer(hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = self.spatial(x.flatten(0, 1)).view_as(x)  # [b, frames/p, patches, h]
        x = sp.all_to_all(x, scatter_dim=PATCHES, gather_dim=FRAMES).transpose(1, 2)  # [b, patches/p, frames, h]
        x = self.temporal(x.flatten(0, 1)).view_as(x).transpose(1, 2)
        return sp.all_to_all(x, scatter_dim=FRAMES, gather_dim=PATCHES)


class VideoDenoiser(nn.Module):
    """It takes and returns whole clips. Only the blocks run on shards."""

    def __init__(self, hidden: int = 32) -> None:
        super().__init__()
        _, frames, patches, pixels = SHAPE
        self.embed = nn.Linear(pixels, hidden)
        self.positions = nn.Parameter(0.02 * torch.randn(frames, patches, hidden))
        self.blocks = nn.Sequential(Block(hidden), Block(hidden))
        self.out = nn.Linear(hidden, pixels)

    def forward(self, clips: Tensor) -> Tensor:
        # DDP averages. The two scales make that a sum for the blocks, where each rank has one term of the gradient.
        x = sp.split_forward_gather_backward(self.embed(clips) + self.positions, FRAMES, grad_scale="down")
        return self.out(sp.gather_forward_split_backward(self.blocks(x), FRAMES, grad_scale="up"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sequence-parallel-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()

    sp.init_sequence_parallel(args.sequence_parallel_size)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    denoiser = VideoDenoiser().to(device)
    model = DistributedDataParallel(denoiser) if dist.is_initialized() else denoiser
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    generator = torch.Generator().manual_seed(sp.get_data_parallel_rank())  # A group's ranks see the same clips.
    for step in range(1, args.steps + 1):
        # Still pictures under fresh noise in each frame: the other frames help to remove it.
        clean = torch.randn(SHAPE, generator=generator)[:, :1].expand(SHAPE)
        noisy = clean + torch.randn(SHAPE, generator=generator)
        loss = F.mse_loss(model(noisy.to(device)), clean.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and sp.get_sequence_parallel_rank() == sp.get_data_parallel_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
