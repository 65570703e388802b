"""Work out each request's phases from the messages alone, so that no stage has to keep them."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import time as unix_time
from typing import Literal

from minivllm.wire import messages as m
from minivllm.wire.loop import Stage

# "batch" is from joining a worker's batch until a step begins on its prompt.
PhaseName = Literal["tokenize", "queue", "batch", "prefill", "decode"]
TYPES = (
    "Request",
    "Admit",
    "Step",
    "StepResult",
    "Outputs",
    "Deltas",
    "Refused",
    "Abort",
    "CacheMiss",
)
MAX_CHOICES = 8  # that are followed, of one request
MAX_REQUESTS = 20_000  # open requests, and as many ended ones
RECENT_STEPS = 8  # for each worker; more than are ever in flight


@dataclass
class Phase:
    name: PhaseName
    process: str
    choice: int | None  # None for the whole request
    start: float  # Unix time
    end: float
    cause: str = ""  # of a return to the queue
    cached_tokens: int = 0
    tokens: int = 0
    steps: int = 0
    batch_sizes: int = 0  # summed over the steps
    compute_seconds: float = 0

    def attributes(self) -> dict[str, str | int | float]:
        values: dict[str, str | int | float] = {"cause": self.cause} if self.cause else {}
        if self.name == "prefill":
            values["cached_tokens"] = self.cached_tokens
        if self.steps:
            values |= {"tokens": self.tokens, "steps": self.steps}
            values["batch_size"] = round(self.batch_sizes / self.steps, 1)
            values["computing_ms"] = round(1000 * self.compute_seconds, 1)
        return values


@dataclass
class RequestTimeline:
    id: str
    start: float
    whole: bool  # whether the request was seen from its beginning
    trace: str = ""
    model: str = ""  # an adapter's name or an alias; the main model has none
    end: float = 0
    first_token_at: float | None = None
    miss: m.CacheMiss | None = None
    outcomes: set[str] = field(default_factory=set)
    unfinished: set[int] = field(default_factory=set)  # choices
    phases: list[Phase] = field(default_factory=list)
    # For each process on a token's way back: the seconds that it held them, and their number.
    hops: dict[str, tuple[float, int]] = field(default_factory=dict)

    def begin(self, name: PhaseName, process: str, choice: int | None, time: float) -> Phase:
        self.phases.append(Phase(name, process, choice, time, time))
        return self.phases[-1]


@dataclass
class Track:
    """The current phase of one sequence."""

    timeline: RequestTimeline
    phase: Phase
    passed_at: float = 0  # when its latest token was last sent on

    def move(self, name: PhaseName, process: str, time: float) -> Phase:
        self.phase.end = time = max(time, self.phase.start)
        self.phase = self.timeline.begin(name, process, self.phase.choice, time)
        return self.phase

    def pass_through(self, process: str, time: float) -> None:
        if self.passed_at:
            seconds, count = self.timeline.hops.get(process, (0, 0))
            self.timeline.hops[process] = (seconds + time - self.passed_at, count + 1)
            self.passed_at = time


class RequestTracer:
    """Builds request timelines from one `stage`'s messages, or from all (None), as in a tap."""

    def __init__(self, on_end: Callable[[RequestTimeline], None], stage: str | None = None) -> None:
        self.open: dict[str, RequestTimeline] = {}
        self._on_end = on_end
        self._stage = stage
        self._tracks: dict[str, Track] = {}  # by sequence id
        self._ended: dict[str, None] = {}  # request ids that steps in flight may still name
        self._steps = defaultdict[str, deque[m.SchedulerOutput]](lambda: deque(maxlen=RECENT_STEPS))

    def on_message(self, time: float, receiver: str, message: m.Message) -> None:
        match message:
            case m.Request():
                if timeline := self._open(message.id, time, message.trace, message.choices):
                    timeline.model = message.adapter or message.model
                    timeline.begin("tokenize", m.TOKENIZER, None, time)
            case m.Admit(requests):
                for request in requests:
                    self._on_admit(request, time)
            case m.SchedulerOutput():
                self._steps[receiver].append(message)
                for new in message.new:
                    self._on_scheduled(new.id, receiver, time)
            case m.ModelRunnerOutput():
                self._on_step_output(message, time)
            case m.Outputs():
                self._on_outputs(message, time)
            case m.Deltas():
                self._on_deltas(message, time)
            case m.CacheMiss(request_id) if request_id in self.open:
                self.open[request_id].miss = message
            case m.RequestFailed(request_id) if request_id in self.open:
                self._end(self.open[request_id], message.code, time)
            case m.Abort(request_id, choices):
                for choice in choices:
                    self._end_sequence(m.make_sequence_id(request_id, choice), "aborted", time)

    def close(self, time: float) -> None:
        for timeline in list(self.open.values()):
            self._end(timeline, "unfinished", time)

    def _open(self, id: str, time: float, trace: str, choices: int) -> RequestTimeline | None:
        """Begin a timeline. A stage follows only the requests that carry a trace context."""
        if id in self._ended or (self._stage and not trace):
            return None
        if len(self.open) >= MAX_REQUESTS:  # a tap missed the oldest one's end
            self._end(next(iter(self.open.values())), "unfinished", time)
        timeline = self.open[id] = RequestTimeline(id, time, bool(choices), trace)
        timeline.unfinished.update(range(choices))
        return timeline

    def _on_admit(self, request: m.TokenizedRequest, time: float) -> None:
        choices = len(request.prompts) * request.n
        if timeline := self.open.get(request.id):
            timeline.phases[0].end = time
            if self._stage == m.TOKENIZER:
                return self._end(timeline, "admitted", time)
        elif timeline := self._open(request.id, time, request.trace, choices):
            timeline.whole = False
        else:
            return
        for choice in range(min(choices, MAX_CHOICES)):
            self._enqueue(timeline, choice, time)

    def _enqueue(self, timeline: RequestTimeline, choice: int, time: float) -> None:
        phase = timeline.begin("queue", m.SCHEDULER, choice, time)
        self._tracks[m.make_sequence_id(timeline.id, choice)] = Track(timeline, phase)

    def _track(self, sequence_id: str, time: float) -> Track | None:
        """Return a sequence's track. A tap also takes up sequences that began before it did."""
        if sequence_id in self._tracks or self._stage:
            return self._tracks.get(sequence_id)
        request_id, choice = m.split_sequence_id(sequence_id)
        if choice < MAX_CHOICES:
            timeline = self.open.get(request_id) or self._open(request_id, time, "", 0)
            if timeline and (not timeline.whole or choice in timeline.unfinished):
                timeline.unfinished.add(choice)
                self._enqueue(timeline, choice, time)
        return self._tracks.get(sequence_id)

    def _on_scheduled(self, sequence_id: str, worker: str, time: float) -> None:
        if track := self._track(sequence_id, time):
            if (before := track.phase).name != "queue":
                cause = "preempted" if before.process == worker else f"left {before.process}"
                track.move("queue", m.SCHEDULER, before.end).cause = cause
            track.move("batch", worker, time)

    def _on_step_output(self, result: m.ModelRunnerOutput, time: float) -> None:
        worker = result.worker
        seconds = result.seconds + result.draft_seconds
        if not (step := next((s for s in self._steps[worker] if s.number == result.step), None)):
            return
        chunks = {chunk.id: chunk for chunk in step.prefills}
        for sequence_id in (*step.decodes, *chunks):
            if not (track := self._track(sequence_id, time - seconds)):
                continue
            phase = track.phase
            chunk = chunks.get(sequence_id)
            if chunk and phase.name != "prefill":
                phase = track.move("prefill", worker, time - seconds)
                phase.cached_tokens = chunk.start
            elif not chunk and phase.name != "decode":
                phase = track.move("decode", worker, phase.end)
            phase.end = track.passed_at = time
            phase.tokens += chunk.length if chunk else len(result.tokens.get(sequence_id, ()))
            phase.steps += 1
            phase.batch_sizes += len(step.decodes) + len(chunks)
            phase.compute_seconds += seconds

    def _on_outputs(self, outputs: m.Outputs, time: float) -> None:
        if self._stage:
            for sequence_id in outputs.released:
                self._end_sequence(sequence_id, "released", time)
            return
        for sequence_id in outputs.tokens.keys() & self._tracks.keys():
            self._tracks[sequence_id].pass_through(m.SCHEDULER, time)

    def _on_deltas(self, deltas: m.Deltas, time: float) -> None:
        for delta in deltas.items:
            if delta.token is not None and (track := self._tracks.get(delta.sequence_id)):
                track.pass_through(m.DETOKENIZER, time)
                track.timeline.first_token_at = track.timeline.first_token_at or time
            if delta.finish:
                self._end_sequence(delta.sequence_id, delta.finish.reason, time)

    def _end_sequence(self, sequence_id: str, outcome: str, time: float) -> None:
        request_id, choice = m.split_sequence_id(sequence_id)
        if (timeline := self.open.get(request_id)) and choice in timeline.unfinished:
            timeline.unfinished.remove(choice)
            timeline.outcomes.add(outcome)
            if not timeline.unfinished:
                self._end(timeline, outcome, time)

    def _end(self, timeline: RequestTimeline, outcome: str, time: float) -> None:
        timeline.outcomes.add(outcome)
        timeline.end = time
        if len(timeline.phases) == 1:
            timeline.phases[0].end = time
        for choice in range(MAX_CHOICES):
            track = self._tracks.pop(m.make_sequence_id(timeline.id, choice), None)
            if track and not track.phase.steps:  # the sequence was still waiting
                track.phase.end = time
        del self.open[timeline.id]
        self._ended[timeline.id] = None
        if len(self._ended) > MAX_REQUESTS:
            del self._ended[next(iter(self._ended))]
        self._on_end(timeline)


class TracedStage(Stage):
    """Traces a stage from outside, by the messages that it takes and gives."""

    def __init__(self, stage: Stage, name: str, on_end: Callable[[RequestTimeline], None]) -> None:
        self._stage = stage
        self._name = name
        self._tracer = RequestTracer(on_end, name)

    def handle(self, message: m.Message, now: float) -> list[m.Outgoing]:
        self._tracer.on_message(unix_time(), self._name, message)
        return self._trace(self._stage.handle(message, now))

    def begin_epoch(self, epoch: m.Epoch) -> None:
        self._tracer.close(unix_time())
        self._stage.begin_epoch(epoch)

    def flush(self, now: float) -> list[m.Outgoing]:
        return self._trace(self._stage.flush(now))

    def _trace(self, outgoing: list[m.Outgoing]) -> list[m.Outgoing]:
        self.wake_at = self._stage.wake_at
        for receiver, message in outgoing:
            self._tracer.on_message(unix_time(), receiver, message)
        return outgoing
