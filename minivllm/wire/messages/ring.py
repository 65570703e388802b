"""The ring's messages: frontend -> tokenizer -> scheduler -> detokenizer -> frontend."""

from typing import Any

from msgspec import field

from minivllm.errors import RequestError
from minivllm.utils.histogram import Counted
from minivllm.wire.messages.parts import (
    NORMAL,
    Chat,
    Logprobs,
    Manifest,
    Message,
    OutputDelta,
    Prompt,
    Schema,
    SequenceRequest,
    TokenizedRequest,
)

FRONTEND, TOKENIZER, SCHEDULER = "frontend", "tokenizer", "scheduler"
EXECUTOR, DETOKENIZER = "executor", "detokenizer"
STAGES = (FRONTEND, TOKENIZER, SCHEDULER, EXECUTOR, DETOKENIZER)

Outgoing = tuple[str, Message]  # (receiver, message)


# Round the ring


class ModelLoaded(Message, tag="ModelLoaded"):
    """Goes once round from the scheduler; its return means that every stage has the model."""

    manifest: Manifest
    max_model_len: int
    error: str | None = None  # why a stage could not load it


class Switch(Message, tag="Switch"):
    """Goes once round after `ModelLoaded`. Requests that follow it are for that model."""

    model: str
    max_model_len: int


class RequestFailed(Message, tag="Refused"):
    """A request's end in an error: from the tokenizer, or from the worker by way of the ring."""

    id: str
    message: str
    code: str
    param: str | None
    status: int = 400

    @staticmethod
    def because(request: str, error: RequestError) -> "RequestFailed":
        return RequestFailed(request, str(error), error.code, error.param, error.status)

    def error(self) -> RequestError:
        return RequestError(self.message, self.code, self.param, self.status)


class Abort(Message, tag="Abort"):
    """Follows a request from the frontend to the scheduler."""

    id: str
    choices: list[int]


class Stats(Message, tag="Stats"):
    """The scheduler's latest figures, for the frontend."""

    serving: bool
    figures: dict[str, Any]
    histograms: dict[str, Counted] = {}
    restarts: list[tuple[int, int]] = []  # by worker, over all models


# To the tokenizer


class Request(Message, tag="Request"):
    id: str
    prompts: list[Prompt]
    n: int  # choices for each prompt
    max_tokens: int | None
    default_max_tokens: int | None  # applies, as far as it fits, when `max_tokens` is None
    sampling: dict[str, Any]  # the fields of `Sampling` that it sets
    stop: list[str] = []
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


class Tokenize(Message, tag="Tokenize"):
    id: str
    prompt: str | Chat
    special_tokens: bool | None  # whether to add a BOS and the like; None: as for generating
    with_names: bool


class Detokenize(Message, tag="Detokenize"):
    id: str
    tokens: list[int]


Asked = Request | Tokenize | Detokenize


class Staged(Message, tag="Staged"):
    """From one of the tokenizer's or the detokenizer's own threads."""

    loaded: ModelLoaded


class Encoded(Message, tag="Encoded"):
    """From one of the tokenizer's own threads."""

    id: str
    outcome: "TokenizedRequest | Answer | RequestFailed | None"  # None: it was aborted


# To the scheduler


class Admit(Message, tag="Admit"):
    requests: list[TokenizedRequest] = field(name="tasks")
    more_follow: bool  # other prompts are being tokenized


class Admin(Message, tag="Admin"):
    """Straight from the frontend. It is answered by way of the ring when the change has ended."""

    id: str
    action: str
    fields: dict[str, Any]


# To the detokenizer


class Started(Message, tag="Started"):
    request: SequenceRequest = field(name="job")
    cached_tokens: int


class Outputs(Message, tag="Outputs"):
    """A job's scores come in the order of its positions: the prompt's, if wanted, come first."""

    started: list[Started] = []
    logprobs: dict[str, list[Logprobs]] = field(default_factory=dict, name="scores")
    tokens: dict[str, list[int]] = {}
    # Jobs that asked for no tokens and are complete, each with its embedding if it wanted one.
    read: dict[str, bytes | None] = {}
    failed: list[RequestFailed] = []
    released: list[str] = []  # each job's id comes here exactly once


class Unload(Message, tag="Unload"):
    instance: int


# To the frontend


class Deltas(Message, tag="Deltas"):
    started: dict[str, int]  # jobs, each with the length of its prompt
    items: list[OutputDelta] = field(name="pieces")


class Answer(Message, tag="Answer"):
    """For an `Admin`, or straight from the tokenizer for a `Tokenize` or a `Detokenize`."""

    id: str
    content: dict[str, Any]


class Fatal(Message, tag="Fatal"):
    """A stage cannot go on, so the server stops."""

    reason: str


# From the frontend to every stage


class Shutdown(Message, tag="Shutdown"):
    exit_code: int
