"""A request's messages: frontend -> tokenizer -> scheduler -> detokenizer -> frontend."""

from typing import Any

from msgspec import field

from minivllm.errors import RequestError
from minivllm.wire.messages import parts
from minivllm.wire.messages.base import Message
from minivllm.wire.messages.images import ImageInput
from minivllm.wire.messages.pooling import PoolingOptions

STAGES = ("frontend", "tokenizer", "scheduler", "executor", "detokenizer")
FRONTEND, TOKENIZER, SCHEDULER, EXECUTOR, DETOKENIZER = STAGES

Outgoing = tuple[str, Message]  # (receiver, message)


# Round the ring


class RequestFailed(Message, tag="Refused"):
    """A request's end in an error: from the tokenizer, or from the worker by way of the ring."""

    id: str
    message: str
    code: str
    param: str | None
    status: int = 400

    @staticmethod
    def from_error(request_id: str, error: RequestError) -> "RequestFailed":
        return RequestFailed(request_id, str(error), error.code, error.param, error.status)

    def error(self) -> RequestError:
        return RequestError(self.message, self.code, self.param, self.status)


class Abort(Message, tag="Abort"):
    """An end to these choices. It takes the request's path from the frontend to the scheduler."""

    id: str
    choices: list[int]


# To the tokenizer


class Request(Message, tag="Request"):
    """A request to run the model, whichever API it came by, before it is tokenized."""

    id: str
    prompts: list[parts.Prompt]
    sampling: parts.SamplingOptions
    n: int = 1  # choices for each prompt
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # applies, as far as it fits, when `max_tokens` is None
    stop: list[str] = []
    ignore_eos: bool = False
    echo: bool = False
    schema: parts.Schema | None = None
    pooling: PoolingOptions | None = None  # set to ask for embeddings in place of text
    priority: int = parts.NORMAL
    trace: str = ""  # a W3C traceparent, if the request is traced
    cache_salt: str = ""  # prompts are cache hits only for requests with the same salt
    add_special_tokens: bool | None = None  # a BOS and the like; None: unless a template runs
    skip_special_tokens: bool = True
    stop_token_ids: list[int] = []
    include_stop: bool = False  # a stop string stays in the text
    model: str = ""  # an alias
    caller: str = ""  # the name of its key
    adapter: str = ""  # its name
    adapter_digest: str = ""  # this and the next are the `Switch`'s that it is bound to
    instance: int = 1

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def images(self) -> list[ImageInput]:
        return [i for each in self.prompts[:1] if isinstance(each, parts.Chat) for i in each.images]


class Tokenize(Message, tag="Tokenize"):
    id: str
    prompt: str | parts.Chat
    special_tokens: bool | None  # whether to add a BOS and the like; None: as for generating
    with_names: bool
    model: str = ""
    instance: int = 1


class Detokenize(Message, tag="Detokenize"):
    id: str
    tokens: list[int]
    model: str = ""
    instance: int = 1


TokenizerInput = Request | Tokenize | Detokenize


class Encoded(Message, tag="Encoded"):
    """The result of a request that was tokenized on one of the tokenizer's threads."""

    id: str
    outcome: "parts.TokenizedRequest | Answer | RequestFailed | None"  # None: it was aborted


# To the scheduler


class Admit(Message, tag="Admit"):
    requests: list[parts.TokenizedRequest] = field(name="tasks")
    more_follow: bool  # other prompts are being tokenized


# To the detokenizer


class Started(Message, tag="Started"):
    request: parts.SequenceRequest = field(name="job")
    cached_tokens: int
    progress: parts.Progress | None = None  # if it had started in an earlier epoch


class Outputs(Message, tag="Outputs"):
    """The results of steps, by sequence. Logprobs are in order of position, the prompt's first."""

    started: list[Started] = []
    logprobs: dict[str, list[parts.Logprobs]] = field(default_factory=dict, name="scores")
    tokens: dict[str, list[int]] = {}
    # Sequences that asked for no tokens and are complete, each with its embedding if wanted.
    read: dict[str, bytes | None] = {}
    failed: list[RequestFailed] = []
    released: list[str] = []  # each sequence's id comes here exactly once
    # Requests that the scheduler has taken, each with its bytes for a `Resume` unless it was one.
    admitted: dict[str, bytes] = {}


# To the frontend


class Deltas(Message, tag="Deltas"):
    started: dict[str, int]  # sequence ids, each with the length of its prompt
    items: list[parts.OutputDelta] = field(name="pieces")
    cached: dict[str, int] = {}  # for those that have started with a cache hit, its length
    admitted: dict[str, bytes] = {}  # as in `Outputs`


class CacheMiss(Message, tag="CacheMiss"):
    """Where a prompt left the closest earlier one of its caller. For the tap and the debug log."""

    id: str
    earlier_id: str
    position: int  # of the first token that differs
    prompt_tokens: int
    cached_tokens: int
    before: str  # the text that leads up to that token
    text: str  # from that token on
    earlier_text: str


class Answer(Message, tag="Answer"):
    """The reply to an `Admin`, or the tokenizer's direct one to a `Tokenize` or `Detokenize`.

    A long list comes as the bytes of its JSON, since unpacking it would hold up the frontend.
    """

    id: str
    content: dict[str, Any]
