"""Seeded random trees, and the dense mask of any `AttentionMask`."""

import random
from itertools import pairwise

import torch
from reference import visible

from megasp.kernels.attention.tiles import AttentionMask


def random_trees(seed, samples, length, segments, window=None):
    """Each sample has up to `segments` segments, in depth-first order. The first sample has a branch."""
    rng, starts, parents = random.Random(seed), [], []
    for sample in range(samples):
        starts.append(tuple(sorted(rng.sample(range(1, length), rng.randint(sample == 0, segments - 1)))))
        row, path = [-1], [0]
        for number in range(1, len(starts[-1]) + 1):
            del path[rng.choice([len(path), rng.randint(number == 1 and sample == 0, len(path))]) :]
            row.append(path[-1] if path else -1)
            path.append(number)
        parents.append(tuple(row))
    return AttentionMask(True, window, tuple(starts), tuple(parents))


def paths(starts, parents, length):
    """For each segment of one sample, the positions from its root to its end."""
    found = []
    for (start, stop), parent in zip(pairwise((0, *starts, length)), parents, strict=True):
        found.append([*(found[parent] if parent >= 0 else ()), *range(start, stop)])
    return found


def dense(samples, length, mask):
    """[sample, query, key]. Each path of a tree is masked as a sequence of its own."""
    if mask.parents is None:
        return visible(samples, length, mask.causal, mask.window, mask.starts)
    seen = torch.zeros(samples, length, length, dtype=torch.bool)
    for sample in range(samples):
        for path in map(torch.tensor, paths(mask.starts[sample], mask.parents[sample], length)):
            seen[sample, path[:, None], path] = visible(1, len(path), window=mask.window)[0]
    return seen
