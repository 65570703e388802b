"""The sequences that wait to run on a worker: by priority, by caller, then by arrival, with aging.

Of one priority, the caller with the fewest running sequences goes next.

Low priority becomes normal after a wait of `aging` seconds. Waiting alone never makes it high, or
under overload a high-priority request would be no quicker than the rest. Instead every few high
admissions promote one overdue sequence, so a flood of them still leaves the others a share.
"""

import bisect
import heapq
import itertools
from collections.abc import Collection, Iterator
from operator import attrgetter

from minivllm.scheduler.fairness import places
from minivllm.scheduler.sequence import Sequence
from minivllm.wire.messages import HIGH, LOW, NORMAL

HIGHS_PER_PROMOTION = 4
_serial = attrgetter("serial")


class WaitingQueue:
    def __init__(self, aging: float) -> None:
        self.aging = aging
        self.tokens = self.max_tokens = 0  # the sums of the sequences' lengths, now and at most
        self._queues: list[list[Sequence]] = [[], [], []]  # by priority
        self.high = self._queues[HIGH]
        self.running: Collection[Sequence] = ()  # the scheduler's
        self._lanes: dict[tuple[int, str], list[Sequence]] = {}  # by priority and caller
        self._members: set[Sequence] = set()
        self._high_admissions = 0

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._members

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain(*self._queues)

    def add(self, sequence: Sequence) -> None:
        """Insert by arrival, so that a preempted or moved sequence regains its place."""
        bisect.insort(self._queues[sequence.priority], sequence, key=_serial)
        lane = self._lanes.setdefault((sequence.priority, sequence.caller), [])
        bisect.insort(lane, sequence, key=_serial)
        self._members.add(sequence)
        self.tokens += len(sequence.tokens)
        self.max_tokens += sequence.max_length

    def remove(self, sequence: Sequence) -> None:
        self._members.remove(sequence)
        key = (sequence.priority, sequence.caller)
        for queue in (self._queues[sequence.priority], self._lanes[key]):
            del queue[bisect.bisect_left(queue, sequence.serial, key=_serial)]
        if not self._lanes[key]:
            del self._lanes[key]
        self.tokens -= len(sequence.tokens)
        self.max_tokens -= sequence.max_length

    def take(self, sequence: Sequence, now: float) -> None:
        """Remove a sequence that is about to run. It keeps the priority that aging gave it."""
        self.remove(sequence)
        sequence.priority = self.aged_priority(sequence, now)
        self._high_admissions += sequence.priority == HIGH
        if self._high_admissions >= HIGHS_PER_PROMOTION:
            self._high_admissions = 0
            self._promote_oldest(now)

    def aged_priority(self, sequence: Sequence, now: float) -> int:
        return min(sequence.priority, NORMAL if now - sequence.arrived_at >= self.aging else LOW)

    @property
    def has_named_callers(self) -> bool:
        return any(caller for _, caller in self._lanes)

    def peek(self, count: int, now: float) -> list[Sequence]:
        if self.has_named_callers:
            return self._peek_in_turns(count, now)
        high, normal, low = (queue[:count] for queue in self._queues)
        if not low:
            return (high + normal)[:count]
        rest = heapq.merge(normal, low, key=lambda s: (self.aged_priority(s, now), s.serial))
        return [*high, *rest][:count]

    def _peek_in_turns(self, count: int, now: float) -> list[Sequence]:
        held = places(self.running)
        ranked = [
            ((self.aged_priority(each, now), held[caller] + at, each.serial), each)
            for (_, caller), lane in self._lanes.items()
            for at, each in enumerate(lane[:count])
        ]
        return [each for _, each in heapq.nsmallest(count, ranked, key=lambda pair: pair[0])]

    def _promote_oldest(self, now: float) -> None:
        heads = [queue[0] for queue in self._queues[NORMAL:] if queue]
        if overdue := [each for each in heads if now - each.progressed_at >= self.aging]:
            self.remove(oldest := min(overdue, key=_serial))
            oldest.priority = HIGH
            self.add(oldest)
