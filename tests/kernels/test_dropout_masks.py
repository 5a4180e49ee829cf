"""A dropout mask does not depend on how many of its tokens are hashed at once."""

import torch

from megasp.kernels import rng


def test_a_mask_in_parts_is_the_whole_mask(monkeypatch):
    tokens = torch.stack([torch.from_numpy(rng.token_keys(1, sample, 11)) for sample in range(2)], dim=1)
    mask, x = rng.DropoutMask(tokens, rng.column_keys(1, "site", 7), 0.5), torch.ones(11, 2, 7)
    whole = mask.apply(x)
    assert whole.unique().tolist() == [0, 2]
    for elements in (5, 40):
        monkeypatch.setattr(rng, "_HASHED_AT_ONCE", elements)
        assert mask.apply(x).equal(whole)
