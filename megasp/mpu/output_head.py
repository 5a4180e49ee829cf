"""The output head, fused with the loss and with its own backward pass, a piece of the tokens at a time.

Stages may share the head by vocabulary. Each adds its rows to the softmax's statistics and passes those on, with the
head's input. The last one has the loss, and the final statistics travel back with the input's gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megasp.kernels.provider import Kernels
from megasp.layout.loads import piece_tokens
from megasp.layout.split import Ranges, split
from megasp.mpu.autograd import gather_tokens, sum_tokens
from megasp.mpu.cross_entropy import STATISTICS, Scores, losses_of, score
from megasp.mpu.group import Group, rows
from megasp.mpu.weight_gradients import count_term, weight_gradient

_ROW_ALIGNMENT = 64  # Elements. Tensor cores need 16-bit rows to start aligned, whatever the vocabulary's size.


class HeadLosses(NamedTuple):
    losses: Tensor  # [s, b]
    statistics: Tensor  # [s, b, 3], over the whole vocabulary.
    input_grad: Tensor | None  # [s/t, b, h], from this stage's rows.


class HeadShard(NamedTuple):
    """A tensor rank's rows of the head. They start at id `first`, and their gradient is added to `main_grad`."""

    weight: Tensor
    first: int
    group: Group
    tokens: Ranges | None
    kernels: Kernels

    def losses(self, x: Tensor, labels: Tensor, scale: float, earlier: Tensor | None = None) -> HeadLosses:
        """For the last rows, or all. If `x` needs a gradient, this is also backward for `scale` times the losses' sum.

        `x` is [s/t, b, h], and `earlier` has the statistics of the stages before.
        """
        training, weight, gemms = x.requires_grad, self.weight.detach(), self.kernels.head_gemms
        whole = gather_tokens(x.detach(), self.group, self.tokens, blocking=True).wait()
        inputs, statistics = whole.flatten(0, 1), []
        # A gathered copy is ours to overwrite.
        input_grad = torch.empty_like(inputs) if training and self.tokens is None else inputs
        for piece in self._pieces(inputs):
            logits = self._logits(rows(inputs, piece))
            own, scores = self._score(logits, piece, labels, earlier)
            statistics.append(own)
            if training:
                scores.gradient(own, scale, self.kernels.softmax)
                gemms.add_weight_gradient(self.weight.main_grad, logits, rows(inputs, piece))  # type: ignore[attr-defined]
                gemms.backward(logits, weight, rows(input_grad, piece))
            del logits, scores  # Before the next piece makes its own.
        final = torch.cat(statistics).view(*labels.shape, STATISTICS)
        if not training:
            return HeadLosses(losses_of(final, labels), final, None)
        count_term(self.weight)
        summing = sum_tokens(input_grad.view_as(whole), self.group, self.tokens)
        return HeadLosses(losses_of(final, labels), final, summing.wait())

    def begin(self, x: Tensor, labels: Tensor, earlier: Tensor | None) -> tuple[Tensor, "SavedLogits"]:
        """For rows that another stage's follow: the statistics so far, and what backward needs."""
        inputs = gather_tokens(x.detach(), self.group, self.tokens, blocking=True).wait().flatten(0, 1)
        logits, pieces = self._logits(inputs), self._pieces(inputs)
        statistics, scores = zip(*(self._score(rows(logits, p), p, labels, earlier) for p in pieces), strict=True)
        saved = SavedLogits(self, x.detach(), logits, list(zip(pieces, scores, strict=True)))
        return torch.cat(statistics).view(*labels.shape, STATISTICS), saved

    def _pieces(self, inputs: Tensor) -> Ranges:
        # Each piece is an exchange, so all ranks must cut alike. A group that talks through the host may hold a CPU.
        on_gpus = inputs.is_cuda and (self.group.size == 1 or self.group.prefers_collectives)
        count = -(-len(inputs) // piece_tokens(inputs.shape[-1], on_gpus))
        return split(len(inputs), count, _ROW_ALIGNMENT if on_gpus else 1)

    def _logits(self, inputs: Tensor) -> Tensor:
        width, out = len(self.weight), None
        if inputs.is_cuda and inputs.element_size() == 2 and width % _ROW_ALIGNMENT:
            padded = inputs.new_empty(len(inputs), width + -width % _ROW_ALIGNMENT)
            padded[:, width:] = 0  # A GEMM may read past a row's end and multiply by zero, which a NaN would survive.
            out = padded[:, :width]
        return self.kernels.head_gemms.forward(inputs, self.weight.detach(), None, out)

    def _score(self, logits: Tensor, piece: range, labels: Tensor, earlier: Tensor | None) -> tuple[Tensor, Scores]:
        before = None if earlier is None else rows(earlier.flatten(0, 1), piece)
        return score(logits, rows(labels.flatten(), piece), self.first, self.group, self.kernels.softmax, before)


class SavedLogits(NamedTuple):
    """A stage's logits, which wait for the final statistics."""

    shard: HeadShard
    x: Tensor
    logits: Tensor
    pieces: list[tuple[range, Scores]]

    def backward(self, statistics: Tensor, scale: float) -> Tensor:
        """These rows' term of the input's gradient. The weight's may be put off, as a layer's may."""
        weight, _, group, tokens, kernels = self.shard
        gathering = gather_tokens(self.x, group, tokens)
        for piece, scores in self.pieces:
            scores.gradient(rows(statistics.flatten(0, 1), piece), scale, kernels.softmax)
        partial = kernels.head_gemms.backward(self.logits, weight.detach())
        whole = gathering.wait()
        summing = sum_tokens(partial.view_as(whole), group, tokens)
        weight_gradient(weight, self.logits, whole.flatten(0, 1), kernels.head_gemms)
        return summing.wait()
