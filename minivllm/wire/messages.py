"""Every message, filed by the stage that first receives it.

frontend -> tokenizer -> scheduler -> detokenizer -> frontend is the ring. The scheduler also talks
to the executor and to each worker. Per-token data travels in one message per step.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

FRONTEND, TOKENIZER, SCHEDULER = "frontend", "tokenizer", "scheduler"
EXECUTOR, DETOKENIZER = "executor", "detokenizer"
STAGES = (FRONTEND, TOKENIZER, SCHEDULER, EXECUTOR, DETOKENIZER)

FinishReason = Literal["stop", "length", "stop_sequence"]


class Message:
    """A dataclass that the codec can carry, alone or inside another."""


Outgoing = tuple[str, Message]  # (receiver, message)


# Parts of several messages


@dataclass
class Manifest(Message):
    """A model whose files are on disk. `instance` tells two loads apart."""

    instance: int
    name: str
    weight_files: list[str]
    tokenizer_file: str
    decoder: dict[str, Any]  # the fields of a `DecoderSpec`
    vocab_size: int
    context_length: int
    eos_tokens: list[int]
    missing_tokens: list[int]  # ids that the model has and the tokenizer lacks
    temperature: float
    top_k: int
    top_p: float


@dataclass
class Sampling(Message):
    temperature: float
    top_k: int
    top_p: float
    seed: int
    choice: int = 0


@dataclass
class Job(Message):
    """A request in tokens, with every default filled in."""

    id: str
    instance: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stop: list[str]
    end_tokens: list[int]


# Round the ring


@dataclass
class ModelLoaded(Message):
    """Goes once round from the scheduler; its return means that every stage has the model."""

    manifest: Manifest
    max_model_len: int


@dataclass
class Refused(Message):
    """A request's end in an error: from the tokenizer, or the detokenizer if it had started."""

    id: str
    message: str
    code: str
    param: str | None
    status: int = 400


@dataclass
class Abort(Message):
    """Follows a request from the frontend to the scheduler."""

    id: str


@dataclass
class Stats(Message):
    """The scheduler's latest figures, for the frontend."""

    serving: bool
    figures: dict[str, Any]


# To the tokenizer


@dataclass
class Request(Message):
    id: str
    prompt: str | list[int]
    max_tokens: int | None
    default_max_tokens: int | None  # applies, as far as it fits, when `max_tokens` is None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int
    stop: list[str]
    ignore_eos: bool


@dataclass
class Encoded(Message):
    """From one of the tokenizer's own threads."""

    id: str
    tokens: list[int]


# To the scheduler


@dataclass
class Admit(Message):
    jobs: list[Job]
    more_follow: bool  # other prompts are being tokenized


@dataclass
class Prepared(Message):
    manifest: Manifest


@dataclass
class WorkerReady(Message):
    worker: str
    pid: int
    blocks: int
    block_size: int
    block_bytes: int
    prefix_blocks: int  # how many may stay cached with no user
    max_model_len: int
    max_batch_size: int
    max_batch_tokens: int
    steps_in_flight: int


@dataclass
class StepResult(Message):
    worker: str
    step: int
    tokens: dict[str, list[int]] = field(default_factory=dict)  # by request
    failed: list[str] = field(default_factory=list)  # requests for which memory ran out
    padding: int = 0  # rows computed beyond those planned
    seconds: float = 0
    sampled_at: float = 0  # Unix time


@dataclass
class Heartbeat(Message):
    worker: str
    progress: int
    gpu_memory: dict[str, int] | None = None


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
class Spawn(Message):
    child: str  # "worker-<id>.<incarnation>", which is also the worker's address
    worker_id: int
    manifest: Manifest


# To a worker


@dataclass
class NewSequence(Message):
    id: str
    tokens: list[int]
    sampling: Sampling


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


# To the detokenizer


@dataclass
class Started(Message):
    job: Job
    cached_tokens: int


@dataclass
class Outputs(Message):
    started: list[Started]
    tokens: dict[str, list[int]]
    released: list[str]  # the scheduler is done with these; each id comes exactly once
    failed: list[str] = field(default_factory=list)  # those of them for which memory ran out


# To the frontend


@dataclass
class Ending(Message):
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass
class Deltas(Message):
    started: list[str]
    pieces: list[tuple[str, int, str]]  # (request, token, text), one for each token
    endings: dict[str, Ending]  # for requests whose last piece is here


@dataclass
class Fatal(Message):
    """A stage cannot go on, so the server stops."""

    reason: str


# From the frontend to every stage


@dataclass
class Shutdown(Message):
    exit_code: int
