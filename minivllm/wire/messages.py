"""Every message, filed by the stage that first receives it.

frontend -> tokenizer -> scheduler -> detokenizer -> frontend is the ring. The scheduler also talks
to the executor and to each worker. Per-token data travels in one message per step. A request has a
job for each of its choices; steps, outputs and deltas name jobs.

Tap recordings hold these messages, so a new field needs a default: see `tap/recording.py`.
"""

from dataclasses import dataclass, field
from typing import Any

from minivllm.errors import RequestError
from minivllm.histogram import Counted
from minivllm.wire.parts import (
    NORMAL,
    Chat,
    Grammar,
    Job,
    Manifest,
    Message,
    Piece,
    Prompt,
    Sampling,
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


@dataclass
class Prepared(Message):
    manifest: Manifest
    weight_bytes: int  # about, once loaded


@dataclass
class Door(Message):
    """Where a worker on Ray listens."""

    host: str
    key: str  # its public one
    inbox: int  # ports
    outbox: int
    shelf: int


@dataclass
class Spawned(Message):
    child: str
    pid: int
    door: Door | None = None


@dataclass
class Capacity(Message):
    """Of one step."""

    sequences: int
    tokens: int
    draws: int  # rows whose logits it can compute


@dataclass
class Guessing(Message):
    """What speculation costs on a worker."""

    cheap_rows: int  # a step of this many takes little longer than one of a single row
    cost: float  # of making a candidate, as a share of a step


@dataclass
class WorkerReady(Message):
    worker: str
    pid: int
    blocks: int
    block_size: int
    block_bytes: int
    prefix_blocks: int  # how many may stay cached with no user
    max_model_len: int
    capacity: Capacity
    steps_in_flight: int
    step_patience: float = 0  # seconds that a step may run without counting any progress
    private_bytes: int = 0  # of the host's memory, which another worker would need too
    spare_bytes: int | None = None  # as in a heartbeat
    guessing: Guessing | None = None
    numerics: str = ""  # what decides the bits of its results, besides the model


@dataclass
class StepResult(Message):
    worker: str
    step: int
    tokens: dict[str, list[int]] = field(default_factory=dict)  # by job, as are the next three
    scores: dict[str, list[Score]] = field(default_factory=dict)
    embeddings: dict[str, bytes] = field(default_factory=dict)
    failed: dict[str, Refused] = field(default_factory=dict)
    padding: int = 0  # rows computed beyond those planned
    seconds: float = 0
    sampled_at: float = 0  # Unix time
    short_of_memory: bool = False  # an allocation failed, though perhaps not for good
    guessed: dict[str, int] = field(default_factory=dict)  # candidates, for each job that had any
    guessing_seconds: float = 0

    def verdict(self, job: str) -> tuple[int, int]:
        """Its candidates that were accepted, and judged: those after a wrong one are not."""
        accepted = len(self.tokens[job]) - 1
        return accepted, min(accepted + 1, self.guessed[job])


@dataclass
class Compiled(Message):
    worker: str
    request: str
    ticket: int
    refused: Refused | None


@dataclass
class Done(Message):
    """A chore's end."""

    worker: str
    ticket: int
    refused: Refused | None = None
    capacity: Capacity | None = None  # after `BatchLimits`
    recipes: list[bytes] = field(default_factory=list)  # after `CheckSnapshot`


@dataclass
class Heartbeat(Message):
    worker: str
    progress: int
    gpu_memory: dict[str, int] | None = None
    spare_bytes: int | None = None  # of the host's memory, if the KV pool is there


FromWorker = StepResult | Heartbeat | Compiled | Done  # once it is ready


@dataclass
class Exited(Message):
    """A child of the executor has ended. `reason` is empty if it did its job."""

    child: str
    reason: str


# To the executor


@dataclass
class Prepare(Message):
    child: str
    instance: int
    model: str
    revision: str | None


@dataclass
class BatchLimits(Message):
    """None is the device's default."""

    max_batch_size: int | None
    max_batch_tokens: int | None


@dataclass
class Spawn(Message):
    child: str  # "worker-<id>.<incarnation>", which is also the worker's address
    worker_id: int
    manifest: Manifest
    workers: int  # that share the machine
    limits: BatchLimits
    max_model_len: int | None  # which it must offer; None leaves that to the settings
    # On Ray, these two are filled in on the way.
    callers: list[str] = field(default_factory=list)  # the public keys that may connect to it
    host: str = ""  # to listen on


@dataclass
class Kill(Message):
    child: str


# To a worker


@dataclass
class Compile(Message):
    """A request's grammar. Its jobs wait until the worker has answered with `Compiled`."""

    request: str
    grammar: Grammar
    ticket: int


@dataclass
class Discard(Message):
    """No later step needs this request's grammar."""

    request: str


@dataclass
class Share(Message):
    """This many workers now share the cores."""

    workers: int


@dataclass
class GiveBack(Message):
    """Return the memory of these unused blocks to the system."""

    blocks: list[int]


@dataclass
class SaveBlocks(Message):
    name: str
    blocks: list[tuple[bytes, int]]  # each with its recipe, which says what it holds
    partial: str  # names the file until it is whole
    first: bool  # of the workers that add to the snapshot in turn
    last: bool


@dataclass
class CheckSnapshot(Message):
    name: str


@dataclass
class LoadBlocks(Message):
    name: str
    blocks: list[tuple[bytes, int]]


Order = BatchLimits | SaveBlocks | CheckSnapshot | LoadBlocks


@dataclass
class Chore(Message):
    """Work besides the steps. The worker answers with `Done`."""

    ticket: int
    order: Order


@dataclass
class HangUp(Message):
    """Never travels: it closes the socket to a receiver that is gone for good."""


@dataclass
class NewSequence(Message):
    id: str
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    draws: bool  # false if it asks for no tokens
    wanted_from: int  # the first position whose output it needs, to score, pool or draw
    dimensions: int  # as in its job


@dataclass
class Prefill(Message):
    id: str
    start: int
    length: int


@dataclass
class Step(Message):
    """The changes since the last step, applied in this order, and then the work.

    A decode names no token: the worker feeds in its own last sample, so a step can be planned
    before the previous one has returned. A prefill that reaches the last known token samples too.
    """

    number: int
    forget: list[str]
    new: list[NewSequence]
    blocks: dict[str, list[int]]  # to append to each block table
    decodes: list[str]
    prefills: list[Prefill]
    guesses: dict[str, int] = field(default_factory=dict)  # the most candidates a decode may have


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
