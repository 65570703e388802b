"""Counts in buckets, cheap enough for every token, and plain enough to travel in a message."""

from bisect import bisect_left
from collections.abc import Sequence

SECONDS = [float(f"{lead}e{power}") for power in range(-3, 3) for lead in (1, 1.5, 2.5, 4, 6)]
COUNTS = [2**power for power in range(18)]

Counted = tuple[Sequence[float], list[int], float]  # upper bounds, counts (+Inf's last), the sum


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def counted(self) -> Counted:
        return self._bounds, list(self._counts), self._sum
