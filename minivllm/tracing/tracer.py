"""Work out each request's phases from the messages alone, so that no stage has to keep them."""

from collections import defaultdict, deque
from collections.abc import Callable

from minivllm.tracing.phases import RequestTimeline, Track
from minivllm.wire import messages as m

TYPES = ("Request", "Admit", "Step", "StepResult", "Outputs", "Deltas", "Refused", "Abort")
FOLLOWED_CHOICES = 8  # of a request
REMEMBERED = 20_000  # open requests, and again ended ones
STEPS_KEPT = 8  # for each worker; more than are ever in flight


class RequestTracer:
    """`vantage` is the process whose messages it is shown. A tap, which sees all, has none."""

    def __init__(
        self, on_end: Callable[[RequestTimeline], None], vantage: str | None = None
    ) -> None:
        self.open: dict[str, RequestTimeline] = {}
        self._on_end, self._vantage = on_end, vantage
        self._tracks: dict[str, Track] = {}  # by job
        self._ended: dict[str, None] = {}  # steps in flight may still name these
        self._steps: defaultdict[str, deque[m.SchedulerOutput]] = defaultdict(
            lambda: deque(maxlen=STEPS_KEPT)
        )

    def see(self, time: float, receiver: str, message: m.Message) -> None:
        match message:
            case m.Request():
                if timeline := self._open(message.id, time, message.trace, message.choices):
                    timeline.begin("tokenize", m.TOKENIZER, None, time)
            case m.Admit(tasks):
                for task in tasks:
                    self._admit(task, time)
            case m.SchedulerOutput():
                self._steps[receiver].append(message)
                for new in message.new:
                    self._scheduled(new.id, receiver, time)
            case m.ModelRunnerOutput():
                self._count(message, time)
            case m.Outputs():
                self._outputs(message, time)
            case m.Deltas():
                self._deltas(message, time)
            case m.RequestFailed(request) if request in self.open:
                self._end(self.open[request], message.code, time)
            case m.Abort(request, choices):
                for choice in choices:
                    self._end_choice(request, choice, "aborted", time)

    def close(self, time: float) -> None:
        for timeline in list(self.open.values()):
            self._end(timeline, "unfinished", time)

    def _open(self, request: str, time: float, trace: str, choices: int) -> RequestTimeline | None:
        """A stage follows only what is traced."""
        if request in self._ended or (self._vantage and not trace):
            return None
        if len(self.open) >= REMEMBERED:  # its end was among the messages that a tap missed
            self._end(next(iter(self.open.values())), "unfinished", time)
        timeline = self.open[request] = RequestTimeline(request, time, bool(choices), trace)
        timeline.unfinished.update(range(choices))
        return timeline

    def _admit(self, task: m.TokenizedRequest, time: float) -> None:
        choices = len(task.prompts) * task.n
        if timeline := self.open.get(task.id):
            timeline.phases[0].end = time
            if self._vantage == m.TOKENIZER:
                return self._end(timeline, "admitted", time)
        elif timeline := self._open(task.id, time, task.trace, choices):
            timeline.whole = False
        for choice in range(min(choices, FOLLOWED_CHOICES)) if timeline else ():
            assert timeline
            phase = timeline.begin("queue", m.SCHEDULER, choice, time)
            self._tracks[m.make_sequence_id(task.id, choice)] = Track(timeline, phase)

    def _track(self, job: str, time: float) -> Track | None:
        """A tap also takes up the requests that began before it did."""
        if job in self._tracks or self._vantage:
            return self._tracks.get(job)
        request, choice = m.split_sequence_id(job)
        if choice < FOLLOWED_CHOICES:
            timeline = self.open.get(request) or self._open(request, time, "", 0)
            if timeline and (not timeline.whole or choice in timeline.unfinished):
                timeline.unfinished.add(choice)
                self._tracks[job] = Track(
                    timeline, timeline.begin("queue", m.SCHEDULER, choice, time)
                )
        return self._tracks.get(job)

    def _scheduled(self, job: str, worker: str, time: float) -> None:
        if track := self._track(job, time):
            if (before := track.phase).name != "queue":
                cause = "preempted" if before.process == worker else f"left {before.process}"
                track.move("queue", m.SCHEDULER, before.end).cause = cause
            track.move("batch", worker, time)

    def _count(self, result: m.ModelRunnerOutput, time: float) -> None:
        worker, seconds = result.worker, result.seconds + result.draft_seconds
        if not (step := next((s for s in self._steps[worker] if s.number == result.step), None)):
            return
        chunks = {chunk.id: chunk for chunk in step.prefills}
        for job in (*step.decodes, *chunks):
            if not (track := self._track(job, time - seconds)):
                continue
            phase, chunk = track.phase, chunks.get(job)
            if chunk and phase.name != "prefill":
                phase = track.move("prefill", worker, time - seconds)
                phase.cached_tokens = chunk.start
            elif not chunk and phase.name != "decode":
                phase = track.move("decode", worker, phase.end)
            phase.end, track.passed_at = time, time
            phase.tokens += chunk.length if chunk else len(result.tokens.get(job, ()))
            phase.steps += 1
            phase.company += len(step.decodes) + len(chunks)
            phase.computing += seconds

    def _outputs(self, outputs: m.Outputs, time: float) -> None:
        if self._vantage:
            for job in outputs.released:
                self._end_choice(*m.split_sequence_id(job), "released", time)
            return
        for job in outputs.tokens.keys() & self._tracks.keys():
            self._tracks[job].pass_through(m.SCHEDULER, time)

    def _deltas(self, deltas: m.Deltas, time: float) -> None:
        for delta in deltas.items:
            if delta.token is not None and (track := self._tracks.get(delta.sequence_id)):
                track.pass_through(m.DETOKENIZER, time)
                track.timeline.first_token_at = track.timeline.first_token_at or time
            if delta.finish:
                self._end_choice(*m.split_sequence_id(delta.sequence_id), delta.finish.reason, time)

    def _end_choice(self, request: str, choice: int, outcome: str, time: float) -> None:
        if (timeline := self.open.get(request)) and choice in timeline.unfinished:
            timeline.unfinished.remove(choice)
            timeline.outcomes.add(outcome)
            if not timeline.unfinished:
                self._end(timeline, outcome, time)

    def _end(self, timeline: RequestTimeline, outcome: str, time: float) -> None:
        timeline.outcomes.add(outcome)
        timeline.end = time
        if len(timeline.phases) == 1:
            timeline.phases[0].end = time
        for choice in range(FOLLOWED_CHOICES):
            track = self._tracks.pop(m.make_sequence_id(timeline.id, choice), None)
            if track and not track.phase.steps:  # it was still waiting
                track.phase.end = time
        del self.open[timeline.id]
        self._ended[timeline.id] = None
        if len(self._ended) > REMEMBERED:
            del self._ended[next(iter(self._ended))]
        self._on_end(timeline)
