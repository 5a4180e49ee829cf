"""The output head, fused with the loss and with its own backward pass, a piece of the tokens at a time."""

import torch
from torch import Tensor

from megasp.kernels._products import add_product
from megasp.kernels._regions import Softmax
from megasp.layout._loads import piece_tokens
from megasp.layout._split import Ranges, split
from megasp.mpu._functions import gather_tokens, sum_tokens
from megasp.mpu._group import Group, rows
from megasp.mpu._loss import score
from megasp.mpu._weight_gradients import count_term

_ROW_ALIGNMENT = 64  # Elements. Tensor cores need 16-bit rows to start aligned, whatever the vocabulary's size.


def head_losses(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    first: int,
    group: Group,
    tokens: Ranges | None,
    softmax: Softmax,
    scale: float,
) -> tuple[Tensor, Tensor | None]:
    """[s/t, b, h] -> the losses [s, b], and the gradient for `x` of `scale` times their sum, if `x` needs one.

    The weight's gradient is added to its `main_grad`. Its rows start at id `first`.
    """
    training, x, matrix = x.requires_grad, x.detach(), weight.detach()
    whole = gather_tokens(x, group, tokens).wait()
    inputs, targets = whole.flatten(0, 1), labels.flatten()
    # Each piece is an exchange, so all ranks must cut alike. A group that talks through the host may hold a CPU.
    on_gpus = x.is_cuda and (group.size == 1 or group.prefers_collectives)
    pieces = split(len(inputs), -(-len(inputs) // piece_tokens(x.shape[-1], on_gpus)), _ROW_ALIGNMENT if on_gpus else 1)
    padding = -len(matrix) % _ROW_ALIGNMENT if x.element_size() == 2 else 0
    memory = x.new_empty(max(map(len, pieces)), len(matrix) + padding)
    losses, gathered = [], tokens is not None
    x_grad = torch.empty_like(inputs) if training and not gathered else inputs  # A gathered copy is ours to overwrite.
    for piece in pieces:
        logits = torch.mm(rows(inputs, piece), matrix.T, out=memory[: len(piece), : len(matrix)])
        loss, scores = score(logits, rows(targets, piece), first, group, softmax)
        losses.append(loss)
        if training:
            scores.gradient(scale, softmax)
            add_product(weight.main_grad, logits.T, rows(inputs, piece))  # type: ignore[attr-defined]
            torch.mm(logits, matrix, out=rows(x_grad, piece))
    del memory, logits, scores
    if not training:
        return torch.cat(losses).view_as(labels), None
    count_term(weight)
    return torch.cat(losses).view_as(labels), sum_tokens(x_grad.view_as(whole), group, tokens).wait()
