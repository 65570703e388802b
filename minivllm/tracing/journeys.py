"""Work out each request's phases from the messages alone, so that no stage has to keep them."""

from collections import defaultdict, deque
from collections.abc import Callable

from minivllm.tracing.phases import Journey, Track
from minivllm.wire import messages as m
from minivllm.wire.parts import Message, Task, job_id, request_of

TYPES = ("Request", "Admit", "Step", "StepResult", "Outputs", "Deltas", "Refused", "Abort")
FOLLOWED_CHOICES = 8  # of a request
REMEMBERED = 20_000  # open requests, and again ended ones
STEPS_KEPT = 8  # for each worker; more than are ever in flight


class Journeys:
    """`vantage` is the process whose messages it is shown. A tap, which sees all, has none."""

    def __init__(self, on_end: Callable[[Journey], None], vantage: str | None = None) -> None:
        self.open: dict[str, Journey] = {}
        self._on_end, self._vantage = on_end, vantage
        self._tracks: dict[str, Track] = {}  # by job
        self._ended: dict[str, None] = {}  # steps in flight may still name these
        self._steps: defaultdict[str, deque[m.Step]] = defaultdict(lambda: deque(maxlen=STEPS_KEPT))

    def see(self, time: float, receiver: str, message: Message) -> None:
        match message:
            case m.Request():
                if journey := self._open(message.id, time, message.trace, message.choices):
                    journey.begin("tokenize", m.TOKENIZER, None, time)
            case m.Admit(tasks):
                for task in tasks:
                    self._admit(task, time)
            case m.Step():
                self._steps[receiver].append(message)
                for new in message.new:
                    self._seat(new.id, receiver, time)
            case m.StepResult():
                self._count(message, time)
            case m.Outputs():
                self._outputs(message, time)
            case m.Deltas():
                self._deltas(message, time)
            case m.Refused(request) if request in self.open:
                self._end(self.open[request], message.code, time)
            case m.Abort(request, choices):
                for choice in choices:
                    self._end_choice(request, choice, "aborted", time)

    def close(self, time: float) -> None:
        for journey in list(self.open.values()):
            self._end(journey, "unfinished", time)

    def _open(self, request: str, time: float, trace: str, choices: int) -> Journey | None:
        """A stage follows only what is traced."""
        if request in self._ended or (self._vantage and not trace):
            return None
        if len(self.open) >= REMEMBERED:  # its end was among the messages that a tap missed
            self._end(next(iter(self.open.values())), "unfinished", time)
        journey = self.open[request] = Journey(request, time, bool(choices), trace)
        journey.unfinished.update(range(choices))
        return journey

    def _admit(self, task: Task, time: float) -> None:
        choices = len(task.prompts) * task.n
        if journey := self.open.get(task.id):
            journey.phases[0].end = time
            if self._vantage == m.TOKENIZER:
                return self._end(journey, "admitted", time)
        elif journey := self._open(task.id, time, task.trace, choices):
            journey.whole = False
        for choice in range(min(choices, FOLLOWED_CHOICES)) if journey else ():
            assert journey
            phase = journey.begin("queue", m.SCHEDULER, choice, time)
            self._tracks[job_id(task.id, choice)] = Track(journey, phase)

    def _track(self, job: str, time: float) -> Track | None:
        """A tap also takes up the requests that began before it did."""
        if job in self._tracks or self._vantage:
            return self._tracks.get(job)
        request, choice = request_of(job)
        if choice < FOLLOWED_CHOICES:
            journey = self.open.get(request) or self._open(request, time, "", 0)
            if journey and (not journey.whole or choice in journey.unfinished):
                journey.unfinished.add(choice)
                self._tracks[job] = Track(
                    journey, journey.begin("queue", m.SCHEDULER, choice, time)
                )
        return self._tracks.get(job)

    def _seat(self, job: str, worker: str, time: float) -> None:
        if track := self._track(job, time):
            if (before := track.phase).name != "queue":
                cause = "preempted" if before.process == worker else f"left {before.process}"
                track.move("queue", m.SCHEDULER, before.end).cause = cause
            track.move("batch", worker, time)

    def _count(self, result: m.StepResult, time: float) -> None:
        worker, seconds = result.worker, result.seconds + result.guessing_seconds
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
                self._end_choice(*request_of(job), "released", time)
            return
        for job in outputs.tokens.keys() & self._tracks.keys():
            self._tracks[job].pass_through(m.SCHEDULER, time)

    def _deltas(self, deltas: m.Deltas, time: float) -> None:
        for piece in deltas.pieces:
            if piece.token is not None and (track := self._tracks.get(piece.job)):
                track.pass_through(m.DETOKENIZER, time)
                track.journey.first_token_at = track.journey.first_token_at or time
            if piece.ending:
                self._end_choice(*request_of(piece.job), piece.ending.reason, time)

    def _end_choice(self, request: str, choice: int, outcome: str, time: float) -> None:
        if (journey := self.open.get(request)) and choice in journey.unfinished:
            journey.unfinished.remove(choice)
            journey.outcomes.add(outcome)
            if not journey.unfinished:
                self._end(journey, outcome, time)

    def _end(self, journey: Journey, outcome: str, time: float) -> None:
        journey.outcomes.add(outcome)
        journey.end = time
        if len(journey.phases) == 1:
            journey.phases[0].end = time
        for choice in range(FOLLOWED_CHOICES):
            track = self._tracks.pop(job_id(journey.id, choice), None)
            if track and not track.phase.steps:  # it was still waiting
                track.phase.end = time
        del self.open[journey.id]
        self._ended[journey.id] = None
        if len(self._ended) > REMEMBERED:
            del self._ended[next(iter(self._ended))]
        self._on_end(journey)
