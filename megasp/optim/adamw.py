"""AdamW over the elements that this rank owns."""

from collections import defaultdict

import torch
from torch import Tensor

from megasp.config.optimizer import OptimizerConfig
from megasp.kernels.adam import AdamKernel, Update, adamw
from megasp.kernels.gemm import squared_norm
from megasp.layout.boxes import Piece
from megasp.layout.ownership import Role
from megasp.layout.parameters import EMBEDDING
from megasp.model.init import WeightSource
from megasp.optim.buffers import FlatBuffers, views

_DECOUPLED = (EMBEDDING, "head.weight")


class AdamW:
    """`pieces`, `grads` and each list in `state` run in parallel."""

    def __init__(self, config: OptimizerConfig, buffers: FlatBuffers, kernel: AdamKernel = adamw) -> None:
        self._config, self._buffers, self._kernel = config, buffers, kernel
        owned = [part for part in buffers.ownership.parts if part.role is Role.PRIMARY]
        self.pieces = [Piece(part.name, part.box) for part in owned]
        self.grads = views(buffers.grads, owned)
        self._weights = views(buffers.weights, owned)
        self._narrow = buffers.weights.dtype != buffers.grads.dtype
        self.state = {
            "weight": [torch.zeros_like(grad) for grad in self.grads] if self._narrow else self._weights,
            "exp_avg": [torch.zeros_like(grad) for grad in self.grads],
            "exp_avg_sq": [torch.zeros_like(grad) for grad in self.grads],
        }

    def load(self, sources: dict[str, WeightSource]) -> None:
        """Fill the named kinds of state. Each rank reads only what it owns, and `publish` sends it the rest."""
        for kind, source in sources.items():
            for piece, tensor in zip(self.pieces, self.state[kind], strict=True):
                tensor.copy_(source(*piece))

    def pieces_by_kind(self) -> dict[str, list[tuple[Piece, Tensor]]]:
        """What this rank adds to a checkpoint."""
        return {kind: list(zip(self.pieces, tensors, strict=True)) for kind, tensors in self.state.items()}

    def squared_grad_norm(self) -> Tensor:
        return squared_norm(self.grads or [self._buffers.grads.new_zeros(1)])

    def squared_weight_norm(self) -> Tensor:
        return squared_norm(self.state["weight"] or [self._buffers.grads.new_zeros(1)])

    def count_zeros(self) -> Tensor:
        """How many elements of the gradient are zero, in float64."""
        counts = [grad.numel() - grad.count_nonzero() for grad in self.grads]
        return torch.stack(counts or [self._buffers.grads.new_zeros(())]).sum(dtype=torch.float64)

    def step(self, update: int, lr: float, scale: Tensor, norm: Tensor, decoupled_lr: float | None = None) -> None:
        """Make update number `update` from the gradients times `scale`, whose global norm is `norm`.

        If the norm is not finite, nothing changes. The device decides that, so the host does not wait.
        """
        config = self._config
        if config.clip_grad:
            scale = scale * (config.clip_grad / (norm + 1e-6)).clamp(max=1)
        alike = defaultdict(list)
        for index, (name, box) in enumerate(self.pieces):
            group_lr = decoupled_lr if decoupled_lr is not None and name in _DECOUPLED else lr
            alike[group_lr, config.weight_decay if len(box) > 1 else 0.0].append(index)  # Norms and biases are vectors.
        for (group_lr, decay), chosen in alike.items():
            tensors = [[kind[index] for index in chosen] for kind in (self.grads, *self.state.values())]
            self._kernel(tensors, Update(update, group_lr, decay, config, scale, ~norm.isfinite()))
        self.publish()

    def publish(self) -> None:
        """Start sending the masters to all who hold the weights."""
        if self._narrow and self._weights:
            torch._foreach_copy_(self._weights, self.state["weight"])
        self._buffers.start_param_sync()
