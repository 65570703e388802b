"""Share a worker's places evenly among the busy callers of one priority."""

from collections import Counter
from collections.abc import Collection, Iterable

from minivllm.scheduler.sequence import Sequence


def places(running: Iterable[Sequence]) -> Counter[str]:
    return Counter(each.caller for each in running)


def over_its_share(running: Collection[Sequence], waiting: Sequence) -> Sequence | None:
    """Return the sequence that should make way: the latest of a caller with two places more.

    With only one more, the two would preempt each other in turn.
    """
    held = places(running)
    rivals = (each for each in running if each.priority >= waiting.priority)
    victim = max(rivals, key=lambda each: (held[each.caller], each.serial), default=None)
    return victim if victim and held[victim.caller] > held[waiting.caller] + 1 else None
