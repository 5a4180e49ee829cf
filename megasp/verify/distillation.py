"""Gives `--verify` a random teacher, and the plain arithmetic of distillation on whole logits."""

import numpy as np
import torch
from torch import Tensor

from megasp.data.dataset import Sample, TopLogprobs
from megasp.mpu.distillation import LEAST_REST, Teacher
from megasp.verify.miniature import RandomDocuments

TOP_K = 8
TOP_LOGPROBS = "top log-probabilities"


class RandomlyTaught:
    """The samples of `data`, with a teacher's entries. Those follow from a token's id, so shared prefixes agree."""

    def __init__(self, data: RandomDocuments, vocab_size: int) -> None:
        self._data, self.has_full_rows = data, data.has_full_rows
        self.order_key, self.tokens_key, self.samples_per_epoch = data.order_key, data.tokens_key, len(data)
        # There is one entry in each of `TOP_K` parts of the vocabulary, so all ranks have some.
        random, width = np.random.default_rng(0), vocab_size // TOP_K
        ids = width * np.arange(TOP_K) + random.integers(width, size=(vocab_size, TOP_K))
        probabilities = random.dirichlet(np.ones(TOP_K + 1), size=vocab_size)[:, :TOP_K]
        self._table = TopLogprobs(ids.astype(np.int32), np.log(probabilities).astype(np.float32))

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> Sample:
        sample = self._data[index]
        tokens = sample.input_ids[sample.labels >= 0]
        return sample._replace(teacher=lambda: TopLogprobs(self._table.ids[tokens], self._table.logprobs[tokens]))


def summed_divergence(logits: Tensor, labels: Tensor, teacher: Teacher) -> Tensor:
    """Add up the scored tokens' divergences from `teacher`, which has all of their entries."""
    scored = labels >= 0
    p = teacher.logprobs[scored].to(logits.dtype).exp()
    q = logits[scored].softmax(-1).gather(-1, teacher.ids[scored].long())
    p, q = (torch.cat([own, (1 - own.sum(-1, keepdim=True)).clamp(min=LEAST_REST)], dim=-1) for own in (p, q))
    return (p * (p / q).log()).sum()


def expected_entries(logits: Tensor, ids: Tensor) -> Tensor:
    """Return the largest log-probabilities of `logits` [tokens, vocabulary], above those at the teacher's `ids`.

    A teacher's values must match both. Its ids need not be the reference's, since rounding breaks near ties.
    """
    logprobs = logits.log_softmax(-1)
    return torch.stack([logprobs.topk(ids.shape[-1]).values, logprobs.gather(-1, ids.long())])
