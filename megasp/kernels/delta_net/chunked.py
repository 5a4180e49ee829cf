"""The gated delta rule in PyTorch, by GEMMs over chunks of tokens (Yang et al., arXiv:2412.06464).

Each value head has a state S of shape [dk, dv]. A token decays it, corrects it, and then reads it:

    S = exp(g) S        u = beta (v - k S)        S = S + k^T u        o = q S

Within a chunk, the corrections u solve a unit triangular system. So only the step from one chunk's state to the
next is sequential. Below, a lane is one sample's value head, and chunked tensors are [chunks, lanes, tokens, ...].
"""

from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from megasp.kernels.gemm import accumulation_dtype

CHUNK = 64
_NEGLIGIBLE = -50.0  # A decay whose logarithm is below this counts as 0, since subnormal numbers are slow on CPUs.


class RuleInputs(NamedTuple):
    """What the delta rule reads of s tokens of b samples. Consecutive value heads share a key head."""

    q: Tensor  # [s, b, key heads, dk], already scaled.
    k: Tensor  # [s, b, key heads, dk], of length 1.
    v: Tensor  # [s, b, value heads, dv]
    g: Tensor  # [s, b, value heads], the logarithm of the decay, in fp32 or wider.
    beta_logits: Tensor  # [s, b, value heads]


class DeltaRule(Protocol):
    """A kernel for the gated delta rule."""

    def __call__(self, inputs: RuleInputs, restarts: Tensor | None, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the outputs, shaped like the values, and the state after the last token.

        `restarts` is [s, b], and true for each token that begins with a state of zeros. States are
        [b, value heads, dk, dv] in fp32 or wider. The first is `state`, or else zeros.
        """


def delta_rule(inputs: RuleInputs, restarts: Tensor | None, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule as `DeltaRule` describes it, in fp32 or wider."""
    return _ChunkedRule.apply(*inputs, restarts, state)


class _Chunks:
    """Holds the chunked operands that both passes use, and converts between tokens and chunks."""

    def __init__(self, q: Tensor, k: Tensor, g: Tensor, beta_logits: Tensor, restarts: Tensor | None) -> None:
        self._length, self._samples, self._heads = g.shape
        self._size = min(CHUNK, self._length)
        self._dtype = accumulation_dtype(q.dtype)
        # The last chunk is padded with tokens whose keys and g are 0, which leave the state alone.
        self.q, self.k = self.chunked(q), self.chunked(k)
        self.beta = self.chunked(beta_logits.unsqueeze(-1)).sigmoid()
        log_decay = self.chunked(g.unsqueeze(-1)).cumsum(2)
        log_between = log_decay - log_decay.mT
        later = torch.ones(self._size, self._size, dtype=torch.bool, device=g.device).triu_(1)
        apart, forgotten = later | (log_between < _NEGLIGIBLE), log_decay < _NEGLIGIBLE
        if restarts is not None:
            document = self.chunked(restarts[:, :, None, None]).cumsum(2)
            apart |= document != document.mT
            forgotten |= document > 0
        # The decays from the chunk's start to each token, from token j to token i, and from each token to the end.
        self.from_start = log_decay.exp().masked_fill_(forgotten, 0)
        self.between = log_between.masked_fill_(apart, 0).exp_().masked_fill_(apart, 0)
        self.to_end = self.between[:, :, -1].unsqueeze(-1)
        self.across = self.from_start[:, :, -1:]
        self.query_scores = (self.q @ self.k.mT).mul_(self.between)
        self.key_scores = (self.k @ self.k.mT).mul_(self.between)
        self.reading_keys, self.writing_keys = self.k * self.from_start, self.k * self.to_end

    def chunked(self, x: Tensor) -> Tensor:
        """Copy [s, b, heads, d] into chunks. If it has fewer heads than the values, each is repeated."""
        if padding := -self._length % self._size:
            x = F.pad(x, (0, 0, 0, 0, 0, 0, 0, padding))
        count, heads, width = len(x) // self._size, x.shape[2], x.shape[3]
        out = x.new_empty(count, self._samples, heads, self._heads // heads, self._size, width, dtype=self._dtype)
        return out.copy_(x.unflatten(0, (count, self._size)).movedim(1, 3).unsqueeze(3)).flatten(1, 3)

    def tokens(self, x: Tensor, dtype: torch.dtype, heads: int | None = None) -> Tensor:
        """Copy chunks back into [s, b, heads, d]. With fewer `heads` than the values', their repeats are summed."""
        x = x.unflatten(1, (self._samples, heads or self._heads, -1))
        x = (x.sum(3) if x.shape[3] > 1 else x.squeeze(3)).movedim(3, 1)
        return x.new_empty(x.shape, dtype=dtype).copy_(x).flatten(0, 1)[: self._length]


class _ChunkedRule(torch.autograd.Function):
    """Saves each chunk's first state, its inverse and its corrections. Backward computes the scores again."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta_logits: Tensor,
        restarts: Tensor | None,
        state: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        own = _Chunks(q, k, g, beta_logits, restarts)
        count, lanes, size, key_size = own.k.shape
        identity = torch.eye(size, dtype=own.k.dtype, device=k.device)
        # The solver reads only what lies below the diagonal.
        inverse = torch.linalg.solve_triangular(own.key_scores * own.beta, identity, upper=False, unitriangular=True)
        solver = inverse * own.beta.mT

        errors = own.chunked(v)
        corrections = torch.empty_like(errors)
        states = errors.new_zeros(count + 1, lanes, key_size, v.shape[-1])
        if state is not None:
            states[0] = state.flatten(0, 1)
        for n in range(count):
            errors[n].baddbmm_(own.reading_keys[n], states[n], alpha=-1)
            torch.bmm(solver[n], errors[n], out=corrections[n])
            torch.mul(states[n], own.across[n], out=states[n + 1]).baddbmm_(own.writing_keys[n].mT, corrections[n])

        out = _add_product((own.q @ states[:-1]).mul_(own.from_start), own.query_scores, corrections)
        ctx.save_for_backward(q, k, g, beta_logits, restarts, inverse, corrections, states)
        return own.tokens(out, v.dtype), states[-1].unflatten(0, v.shape[1:3]).clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Tensor, last_state_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, g, beta_logits, restarts, inverse, corrections, states = ctx.saved_tensors
        own = _Chunks(q, k, g, beta_logits, restarts)
        grad = own.chunked(out_grad)

        correction_grads = own.query_scores.mT @ grad
        solved = torch.empty_like(correction_grads)  # The gradient of the triangular system's right-hand side.
        state_grads = torch.empty_like(states)
        torch.matmul((own.q * own.from_start).mT, grad, out=state_grads[:-1])
        state_grads[-1] = last_state_grad.flatten(0, 1)
        reading_keys = own.reading_keys.mul_(own.beta)
        for n in reversed(range(len(grad))):
            correction_grads[n].baddbmm_(own.writing_keys[n], state_grads[n + 1])
            torch.bmm(inverse[n].mT, correction_grads[n], out=solved[n])
            state_grads[n].addcmul_(state_grads[n + 1], own.across[n]).baddbmm_(reading_keys[n].mT, solved[n], alpha=-1)
        logits_grad = _dot(solved, corrections).mul_(1 - own.beta)
        v_grad = solved.mul_(own.beta)

        # Through the states: queries and keys read a chunk's first one, and keys write into the next.
        q_grad = (grad @ states[:-1].mT).mul_(own.from_start)
        k_grad = (v_grad @ states[:-1].mT).mul_(-own.from_start)
        written_grad = (corrections @ state_grads[1:].mT).mul_(own.to_end)
        # Through the scores within a chunk.
        query_scores_grad = grad @ corrections.mT
        key_scores_grad = (v_grad @ corrections.mT).tril_(-1).neg_()

        # A token's g is a term of each decay that spans it. The diagonal spans no token, and would only add rounding.
        pairs = own.query_scores.mul_(query_scores_grad).addcmul_(own.key_scores, key_scores_grad).tril_(-1)
        ending = (pairs.sum(3) - pairs.sum(2)).unsqueeze(-1) + _dot(own.q, q_grad) + _dot(own.k, k_grad)
        ending[:, :, -1:] += own.across * _dot(states[:-1], state_grads[1:]).sum(2, keepdim=True)
        g_grad = ending.flip(2).cumsum(2).flip(2)
        g_grad[:, :, 1:] += _dot(own.k, written_grad)[:, :, :-1].cumsum(2)

        query_scores_grad *= own.between
        key_scores_grad *= own.between
        _add_product(q_grad, query_scores_grad, own.k)
        _add_product(k_grad.add_(written_grad), query_scores_grad.mT, own.q)
        _add_product(k_grad, key_scores_grad + key_scores_grad.mT, own.k)
        return (
            own.tokens(q_grad, q.dtype, q.shape[2]),
            own.tokens(k_grad, k.dtype, k.shape[2]),
            own.tokens(v_grad, out_grad.dtype),
            own.tokens(g_grad, g.dtype).squeeze(-1),
            own.tokens(logits_grad, beta_logits.dtype).squeeze(-1),
            None,
            state_grads[0].view(last_state_grad.shape) if ctx.needs_input_grad[-1] else None,
        )


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Add `a @ b` to the contiguous, chunked tensor `total` in place."""
    total.flatten(0, 1).baddbmm_(a.flatten(0, 1), b.flatten(0, 1))
    return total


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
