"""Sequences that wait for a worker's seat: by priority, then by arrival, with aging.

A low one that has waited `aging` seconds ranks as normal. Nothing ranks as high by waiting alone,
or under overload a high request would be no quicker than the rest. Instead every few high
admissions make one overdue sequence high, so a flood of them still leaves the others a share.
"""

import bisect
import heapq
import itertools
from collections.abc import Iterator
from operator import attrgetter

from minivllm.scheduler.sequence import Sequence
from minivllm.wire.messages import HIGH, LOW, NORMAL

HIGHS_PER_PROMOTION = 4
_serial = attrgetter("serial")


class Queue:
    def __init__(self, aging: float) -> None:
        self.aging = aging
        self.tokens = self.max_tokens = 0  # the sums of their lengths, now and at most
        self._lanes: list[list[Sequence]] = [[], [], []]  # by priority
        self._members: set[Sequence] = set()
        self._highs = 0

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._members

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain(*self._lanes)

    @property
    def urgent(self) -> list[Sequence]:
        return self._lanes[HIGH]

    def add(self, sequence: Sequence) -> None:
        """One that comes back, or from another worker, regains the place of its arrival."""
        bisect.insort(self._lanes[sequence.priority], sequence, key=_serial)
        self._members.add(sequence)
        self.tokens += len(sequence.tokens)
        self.max_tokens += sequence.max_length

    def remove(self, sequence: Sequence) -> None:
        self._members.remove(sequence)
        lane = self._lanes[sequence.priority]
        del lane[bisect.bisect_left(lane, sequence.serial, key=_serial)]
        self.tokens -= len(sequence.tokens)
        self.max_tokens -= sequence.max_length

    def take(self, sequence: Sequence, now: float) -> None:
        """Remove one that is about to run. It keeps the rank that it has earned."""
        self.remove(sequence)
        sequence.priority = self.rank(sequence, now)
        self._highs += sequence.priority == HIGH
        if self._highs >= HIGHS_PER_PROMOTION:
            self._highs = 0
            self._promote(now)

    def rank(self, sequence: Sequence, now: float) -> int:
        return min(sequence.priority, NORMAL if now - sequence.arrived >= self.aging else LOW)

    def first(self, count: int, now: float) -> list[Sequence]:
        high, normal, low = (lane[:count] for lane in self._lanes)
        if not low:
            return (high + normal)[:count]
        rest = heapq.merge(normal, low, key=lambda each: (self.rank(each, now), each.serial))
        return [*high, *rest][:count]

    def _promote(self, now: float) -> None:
        heads = [lane[0] for lane in self._lanes[NORMAL:] if lane]
        if overdue := [each for each in heads if now - each.served_at >= self.aging]:
            self.remove(oldest := min(overdue, key=_serial))
            oldest.priority = HIGH
            self.add(oldest)
