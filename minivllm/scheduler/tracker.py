"""A model's open requests, and the news of them that the detokenizer has yet to get."""

import itertools
from collections import OrderedDict

from minivllm.scheduler.sequence import Sequence
from minivllm.scheduler.speculation.stats import SpecDecodeStats
from minivllm.utils.histogram import SECONDS, Histogram
from minivllm.wire.messages import Outputs, Started, TokenizedRequest


class RequestTracker:
    def __init__(self) -> None:
        self.open: dict[str, dict[str, Sequence]] = {}  # by request, then by job
        self.outputs = Outputs()
        self.spec_stats = SpecDecodeStats()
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

    def enter(self, task: TokenizedRequest, now: float) -> list[Sequence]:
        sequences = [
            Sequence.of(job, task, next(self._serials), now) for job in task.sequence_requests()
        ]
        self.open[task.id] = {sequence.id: sequence for sequence in sequences}
        self._unstarted[task.id] = now
        return sequences

    def start(self, sequence: Sequence, cached: int, now: float) -> None:
        sequence.started = True
        self.waits.observe(now - sequence.arrived)
        self._unstarted.pop(sequence.request_id, None)
        self.prompt_tokens += len(sequence.request.prompt)
        self.cached_tokens += cached
        self.outputs.started.append(Started(sequence.request, cached))

    def release(self, sequence: Sequence) -> None:
        sequence.finished = True
        self.outputs.released.append(sequence.id)
        del self.open[sequence.request_id][sequence.id]
        if not self.open[sequence.request_id]:
            del self.open[sequence.request_id]
            self._unstarted.pop(sequence.request_id, None)

    def unstarted_since(self, time: float) -> list[str]:
        """Requests that came by then, and of which no choice has begun."""
        early = itertools.takewhile(lambda entry: entry[1] <= time, self._unstarted.items())
        return [request for request, _ in early]

    def take_outputs(self) -> Outputs | None:
        outputs = self.outputs
        if not (outputs.started or outputs.tokens or outputs.logprobs or outputs.released):
            return None
        self.outputs = Outputs()
        return outputs
