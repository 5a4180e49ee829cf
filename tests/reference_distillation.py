"""Megatron's distillation loss on whole logits, written from its definition."""

from itertools import pairwise

import numpy as np
import torch
from safetensors.torch import load_file

from megasp.data.dataset import TopLogprobs


def divergence(logits, ids, logprobs):
    """KL(teacher || student) over the entries `ids` that are not negative, and one bucket for the other tokens."""
    listed = (ids[..., None] == torch.arange(logits.shape[-1])).double()  # [..., k, vocabulary]
    p = (logprobs.double().exp()[..., None] * listed).sum(-2)
    log_q = logits.log_softmax(-1)
    p_rest = (1 - p.sum(-1)).clamp(min=1e-8)
    q_rest = (log_q.exp() * (1 - listed.sum(-2))).sum(-1).clamp(min=1e-8)
    return (torch.xlogy(p, p) - p * log_q).sum(-1) + p_rest * (p_rest / q_rest).log()


def stored_entries(folder):
    """Each sample's (ids, log-probabilities) for each scored token, read as docs/reference/distillation.md says."""
    samples = {}
    for path in folder.glob("samples-*.safetensors"):
        file, first = load_file(path), int(path.name.split("-")[1])
        ids = sum(column.long() << 8 * place for place, column in enumerate(file["ids"].T))
        counts = file["counts"].tolist()
        tokens = list(zip(ids.split(counts), file["logprobs"].split(counts), strict=True)) if counts else []
        for number, (start, stop) in enumerate(pairwise([0, *file["index"][:, 0].tolist()]), first):
            samples[number] = tokens[start:stop]
    return samples


class Taught:
    """`dataset` with a teacher whose entries follow from a token and its label. Some tokens have fewer than others."""

    def __init__(self, dataset, vocab_size, weight):
        self._dataset, self.kd_weight = dataset, weight
        if hasattr(dataset, "has_full_rows"):
            self.has_full_rows = dataset.has_full_rows
        logits = 2 * torch.randn(vocab_size, vocab_size, vocab_size, generator=torch.Generator().manual_seed(0))
        logprobs, ids = logits.log_softmax(-1).topk(4)
        ids[::2, :, 2:] = -1
        self._ids, self._logprobs = ids.numpy().astype(np.int32), logprobs.numpy()

    def __len__(self):
        return len(self._dataset)

    def __getitem__(self, index):
        sample = self._dataset[index]
        key = sample.input_ids[sample.labels >= 0], sample.labels[sample.labels >= 0]
        return sample._replace(teacher=lambda: TopLogprobs(self._ids[key], self._logprobs[key]))
