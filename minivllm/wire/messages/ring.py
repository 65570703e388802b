"""The ring's messages: frontend -> tokenizer -> scheduler -> detokenizer -> frontend."""

from dataclasses import dataclass, field
from typing import Any

from minivllm.errors import RequestError
from minivllm.histogram import Counted
from minivllm.wire.parts import (
    NORMAL,
    Chat,
    Job,
    Manifest,
    Message,
    Piece,
    Prompt,
    Schema,
    Score,
    Task,
)

FRONTEND, TOKENIZER, SCHEDULER = "frontend", "tokenizer", "scheduler"
EXECUTOR, DETOKENIZER = "executor", "detokenizer"
STAGES = (FRONTEND, TOKENIZER, SCHEDULER, EXECUTOR, DETOKENIZER)

Outgoing = tuple[str, Message]  # (receiver, message)


# Round the ring


@dataclass
class ModelLoaded(Message):
    """Goes once round from the scheduler; its return means that every stage has the model."""

    manifest: Manifest
    max_model_len: int
    error: str | None = None  # why a stage could not load it


@dataclass
class Switch(Message):
    """Goes once round after `ModelLoaded`. Requests that follow it are for that model."""

    model: str
    max_model_len: int


@dataclass
class Refused(Message):
    """A request's end in an error: from the tokenizer, or from the worker by way of the ring."""

    id: str
    message: str
    code: str
    param: str | None
    status: int = 400

    @staticmethod
    def because(request: str, error: RequestError) -> "Refused":
        return Refused(request, str(error), error.code, error.param, error.status)

    def error(self) -> RequestError:
        return RequestError(self.message, self.code, self.param, self.status)


@dataclass
class Abort(Message):
    """Follows a request from the frontend to the scheduler."""

    id: str
    choices: list[int]


@dataclass
class Stats(Message):
    """The scheduler's latest figures, for the frontend."""

    serving: bool
    figures: dict[str, Any]
    histograms: dict[str, Counted] = field(default_factory=dict)
    restarts: list[tuple[int, int]] = field(default_factory=list)  # by worker, over all models


# To the tokenizer


@dataclass
class Request(Message):
    id: str
    prompts: list[Prompt]
    n: int  # choices for each prompt
    max_tokens: int | None
    default_max_tokens: int | None  # applies, as far as it fits, when `max_tokens` is None
    sampling: dict[str, Any]  # the fields of `Sampling` that it sets
    stop: list[str] = field(default_factory=list)
    ignore_eos: bool = False
    echo: bool = False
    schema: Schema | None = None
    embed: bool = False
    dimensions: int | None = None
    priority: int = NORMAL
    trace: str = ""  # a W3C traceparent, if its spans are wanted

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


@dataclass
class Tokenize(Message):
    id: str
    prompt: str | Chat
    special_tokens: bool | None  # whether to add a BOS and the like; None: as for generating
    with_names: bool


@dataclass
class Detokenize(Message):
    id: str
    tokens: list[int]


Asked = Request | Tokenize | Detokenize


@dataclass
class Staged(Message):
    """From one of the tokenizer's or the detokenizer's own threads."""

    loaded: ModelLoaded


@dataclass
class Encoded(Message):
    """From one of the tokenizer's own threads."""

    id: str
    outcome: "Task | Answer | Refused | None"  # None: it was aborted


# To the scheduler


@dataclass
class Admit(Message):
    tasks: list[Task]
    more_follow: bool  # other prompts are being tokenized


@dataclass
class Admin(Message):
    """Straight from the frontend. It is answered by way of the ring when the change has ended."""

    id: str
    action: str
    fields: dict[str, Any]


# To the detokenizer


@dataclass
class Started(Message):
    job: Job
    cached_tokens: int


@dataclass
class Outputs(Message):
    """A job's scores come in the order of its positions: the prompt's, if wanted, come first."""

    started: list[Started] = field(default_factory=list)
    scores: dict[str, list[Score]] = field(default_factory=dict)
    tokens: dict[str, list[int]] = field(default_factory=dict)
    # Jobs that asked for no tokens and are complete, each with its embedding if it wanted one.
    read: dict[str, bytes | None] = field(default_factory=dict)
    failed: list[Refused] = field(default_factory=list)
    released: list[str] = field(default_factory=list)  # each job's id comes here exactly once


@dataclass
class Unload(Message):
    instance: int


# To the frontend


@dataclass
class Deltas(Message):
    started: dict[str, int]  # jobs, each with the length of its prompt
    pieces: list[Piece]

    def __post_init__(self) -> None:
        if self.pieces and type(self.pieces[0]) is not Piece:  # msgpack gives plain lists
            self.pieces = [tuple.__new__(Piece, fields) for fields in self.pieces]


@dataclass
class Answer(Message):
    """For an `Admin`, or straight from the tokenizer for a `Tokenize` or a `Detokenize`."""

    id: str
    content: dict[str, Any]


@dataclass
class Fatal(Message):
    """A stage cannot go on, so the server stops."""

    reason: str


# From the frontend to every stage


@dataclass
class Shutdown(Message):
    exit_code: int
