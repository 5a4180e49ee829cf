"""Orders a file's rows or documents before --split divides them, for --shuffle-split."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_STREAM = 2**31  # It sets this order apart from those of the epochs, which have the same seed.


def split_order(count: int, seed: int) -> NDArray[Any]:
    """Return a permutation of `count` rows. NumPy keeps the streams of `RandomState` fixed across its releases."""
    return np.random.RandomState([seed, _STREAM]).permutation(count)
