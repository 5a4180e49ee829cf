"""The one rule that shares out heads, columns, vocabulary rows, tokens and samples."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from itertools import accumulate, pairwise

Ranges = tuple[range, ...]

# Alignment may cost the fullest rank this much more work than its exact share.
_SLACK = Fraction(1, 32)


def split(total: int, shares: int | Sequence[float], unit: int = 1) -> Ranges:
    """Cut `range(total)` in proportion to `shares`, or into that many equal parts.

    Remainders go to the largest fractions, and ties to the lowest rank. Edges fall on multiples of
    `unit`, which is halved for as long as it would leave a rank empty or overloaded.
    """
    return _split(total, (1,) * shares if isinstance(shares, int) else tuple(shares), unit)


@cache
def _split(total: int, shares: tuple[float, ...], unit: int) -> Ranges:
    exact = {share: Fraction(share) for share in set(shares)}
    scale = math.lcm(*(fraction.denominator for fraction in exact.values()))
    integers = {share: int(fraction * scale) for share, fraction in exact.items()}
    weights = [integers[share] for share in shares]
    units, whole = -(-total // unit), sum(weights)
    counts = [units * weight // whole for weight in weights]
    by_remainder = sorted(range(len(shares)), key=lambda rank: -(units * weights[rank] % whole))
    for rank in by_remainder[: units - sum(counts)]:
        counts[rank] += 1
    edges = [min(edge * unit, total) for edge in accumulate(counts, initial=0)]
    parts = tuple(range(*pair) for pair in pairwise(edges))
    pairs = zip(parts, weights, strict=True)
    fair = unit == 1 or all(0 < len(part) * whole <= total * weight * (1 + _SLACK) for part, weight in pairs)
    return parts if fair else _split(total, shares, unit // 2)


def ranges_of(sizes: Sequence[int]) -> Ranges:
    """Lay `sizes` end to end."""
    return tuple(range(*pair) for pair in pairwise(accumulate(sizes, initial=0)))


def zigzag(total: int, shares: int | Sequence[float]) -> tuple[Ranges, ...]:
    """Give each rank a run from the front and its mirror from the back, which evens out causal work.

    position   0  1  2  3  4  5  6  7  8  9  10
    rank       0  0  1  1  2  2  2  1  1  0  0
    """
    sizes = [len(part) for part in split(total, shares)]
    runs = ranges_of([size - size // 2 for size in sizes[:-1]] + sizes[-1:] + [size // 2 for size in sizes[-2::-1]])
    return tuple(
        tuple(run for run in dict.fromkeys((runs[rank], runs[-1 - rank])) if run) for rank in range(len(sizes))
    )


def rows_of(runs: Sequence[range], rows: range) -> Ranges:
    """The positions in the rows `rows` of a tensor that holds `runs` end to end."""
    firsts = accumulate(map(len, runs), initial=0)
    parts = (
        run[max(rows.start - first, 0) : max(rows.stop - first, 0)] for run, first in zip(runs, firsts, strict=False)
    )
    return tuple(filter(None, parts))
