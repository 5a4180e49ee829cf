"""The sequences of one conversation share a sample in a new run, and a stored run keeps its own packing."""

import numpy as np

from megasp.data.chat.packing import bundles_of, pack, pack_bundles


def test_a_conversation_takes_as_few_samples_as_hold_it():
    sizes, conversations = np.array([3, 4, 5, 6, 2, 2, 2, 9]), np.array([0, 0, 0, 0, 1, 2, 2, 2])
    firsts = bundles_of(sizes, conversations, 11)
    assert firsts.tolist() == [0, 2, 4, 5, 7]
    order, bounds = pack_bundles(sizes, firsts, 11, seed=0)
    assert sorted(own.tolist() for own in np.split(order, bounds[1:-1])) == [[0, 1, 5, 6], [2, 3], [7, 4]]


def test_conversations_of_one_sequence_are_packed_as_single_sequences_are():
    sizes = np.random.default_rng(0).integers(1, 50, size=200)
    firsts = bundles_of(sizes, np.arange(200), 64)
    for own, expected in zip(pack_bundles(sizes, firsts, 64, seed=3), pack(sizes, 64, seed=3), strict=True):
        assert np.array_equal(own, expected)
