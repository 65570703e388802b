"""A model's open requests, and the news of them that the detokenizer has yet to get."""

import itertools
from collections import OrderedDict

from minivllm.histogram import SECONDS, Histogram
from minivllm.scheduler.gain import Gain
from minivllm.scheduler.sequence import Sequence
from minivllm.wire.messages import Outputs, Started
from minivllm.wire.parts import Task


class Ledger:
    def __init__(self) -> None:
        self.open: dict[str, dict[str, Sequence]] = {}  # by request, then by job
        self.outputs = Outputs()
        self.gain = Gain()
        self._unstarted: OrderedDict[str, float] = OrderedDict()  # requests, with their arrivals
        self._serials = itertools.count()
        self.prompt_tokens = self.cached_tokens = 0
        self.waits = Histogram(SECONDS)

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(1, self.prompt_tokens)

    @property
    def settled(self) -> bool:
        """Every request has ended, and the news of that has gone out."""
        return not (self.open or self.outputs.released)

    def enter(self, task: Task, now: float) -> list[Sequence]:
        sequences = [Sequence.of(job, task, next(self._serials), now) for job in task.jobs()]
        self.open[task.id] = {sequence.id: sequence for sequence in sequences}
        self._unstarted[task.id] = now
        return sequences

    def start(self, sequence: Sequence, cached: int, now: float) -> None:
        sequence.started = True
        self.waits.observe(now - sequence.arrived)
        self._unstarted.pop(sequence.request, None)
        self.prompt_tokens += len(sequence.job.prompt)
        self.cached_tokens += cached
        self.outputs.started.append(Started(sequence.job, cached))

    def release(self, sequence: Sequence) -> None:
        sequence.finished = True
        self.outputs.released.append(sequence.id)
        del self.open[sequence.request][sequence.id]
        if not self.open[sequence.request]:
            del self.open[sequence.request]
            self._unstarted.pop(sequence.request, None)

    def unstarted_since(self, time: float) -> list[str]:
        """Requests that came by then, and of which no choice has begun."""
        early = itertools.takewhile(lambda entry: entry[1] <= time, self._unstarted.items())
        return [request for request, _ in early]

    def take_outputs(self) -> Outputs | None:
        outputs = self.outputs
        if not (outputs.started or outputs.tokens or outputs.scores or outputs.released):
            return None
        self.outputs = Outputs()
        return outputs
