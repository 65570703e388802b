"""A request's timeline, as the phases that it goes through."""

from dataclasses import dataclass, field
from typing import Literal

# "batch" is from joining a worker's batch until a step begins on its prompt.
PhaseName = Literal["tokenize", "queue", "batch", "prefill", "decode"]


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
    end: float = 0
    first_token_at: float | None = None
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
