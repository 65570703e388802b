"""A model's open requests, and their outputs that the detokenizer has yet to get."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from minivllm.scheduler.disk.stats import DiskStats
from minivllm.scheduler.sequence import Sequence
from minivllm.scheduler.speculation.stats import SpecDecodeStats
from minivllm.utils.histogram import SECONDS, Histogram
from minivllm.wire import codec
from minivllm.wire.messages import Outputs, Resume, Started, TokenizedRequest


class RequestTracker:
    def __init__(self, serials: Iterator[int] | None = None, resumable: bool = False) -> None:
        """Trackers whose sequences can meet in a queue must share their `serials`."""
        self._resumable = resumable
        self.serials = serials or itertools.count()
        self.open: dict[str, dict[str, Sequence]] = {}  # by request id, then by sequence id
        self.outputs = Outputs()
        self.spec_stats = SpecDecodeStats()
        self.disk_stats = DiskStats()
        self.prompt_tokens = self.cached_tokens = 0
        self.queue_times = Histogram(SECONDS)
        self._unstarted: OrderedDict[str, float] = OrderedDict()  # arrival times, by request id

    @property
    def drained(self) -> bool:
        """Whether every request has finished, and its last output has been taken."""
        return not (self.open or self.outputs.released)

    def add(self, request: TokenizedRequest, now: float) -> dict[str, Sequence]:
        if self._resumable:
            self.outputs.admitted[request.id] = codec.encode(request)
        return self._open(request, now)

    def resume(self, request: TokenizedRequest, resume: Resume, now: float) -> dict[str, Sequence]:
        sequences = self._open(request, now)
        self.outputs.admitted[request.id] = b""
        if resume.started or resume.finished:
            del self._unstarted[request.id]
        for sequence_id in resume.finished:
            del sequences[sequence_id]
        for sequence_id, progress in resume.started.items():
            (sequence := sequences[sequence_id]).resume(progress)
            self.outputs.started.append(Started(sequence.request, progress.cached_tokens, progress))
        return sequences

    def start(self, sequence: Sequence, num_cached: int, now: float) -> None:
        sequence.started = True
        self.queue_times.observe(now - sequence.arrived_at)
        self._unstarted.pop(sequence.request_id, None)
        self.prompt_tokens += len(sequence.request.prompt)
        self.cached_tokens += num_cached
        self.outputs.started.append(Started(sequence.request, num_cached))

    def finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        self.outputs.released.append(sequence.id)
        del self.open[sequence.request_id][sequence.id]
        if not self.open[sequence.request_id]:
            del self.open[sequence.request_id]
            self._unstarted.pop(sequence.request_id, None)

    def unstarted_since(self, time: float) -> list[str]:
        """Return the ids of the requests that arrived by `time` and have started no sequence."""
        early = itertools.takewhile(lambda entry: entry[1] <= time, self._unstarted.items())
        return [request_id for request_id, _ in early]

    def take_outputs(self) -> Outputs | None:
        outputs = self.outputs
        if not (
            outputs.started
            or outputs.tokens
            or outputs.logprobs
            or outputs.released
            or outputs.admitted
        ):
            return None
        self.outputs = Outputs()
        return outputs

    def _open(self, request: TokenizedRequest, now: float) -> dict[str, Sequence]:
        self.open[request.id] = {
            each.id: Sequence(each, request, next(self.serials), now)
            for each in request.sequence_requests()
        }
        self._unstarted[request.id] = now
        return self.open[request.id]
