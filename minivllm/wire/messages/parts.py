"""What messages are made of. JSON that a user wrote travels as text, never as maps."""

import json
from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from minivllm.wire.messages.base import Message
from minivllm.wire.messages.images import Image, ImageInput, Pixels
from minivllm.wire.messages.markup import Markup
from minivllm.wire.messages.pooling import Pair, PoolingTask

FinishReason = Literal["stop", "length", "stop_sequence", "tool_calls"]
Thinking = Literal["no", "may", "begun"]  # whether a reply begins with reasoning

HIGH, NORMAL, LOW = range(3)  # priorities

# A token's logprob, then the likeliest tokens and theirs.
Logprobs = tuple[float, list[int], list[float]]
MAX_TOP_LOGPROBS = 20


def make_sequence_id(request_id: str, index: int) -> str:
    return f"{request_id}/{index}"


def split_sequence_id(sequence_id: str) -> tuple[str, int]:
    request_id, _, index = sequence_id.rpartition("/")
    return request_id, int(index)


# A request, as its sender wrote it


class Schema(Message, tag="Schema"):
    text: str
    strict: bool  # else keywords that cannot be enforced are passed over
    syntax: Literal["json", "regex", "choice", "grammar"] = "json"  # a choice is a JSON list
    param: str = "response_format"  # the request's field that gave it


class Tool(Message, tag="Tool"):
    name: str
    definition: str  # JSON, for the template
    parameters: Schema


class Chat(Message, tag="Chat"):
    turns: str  # JSON, for the template
    tools: list[Tool]
    tool_choice: Literal["none", "auto", "required"]
    only_tool: str | None  # the name of the tool that must be called
    variables: str  # JSON: the template's other inputs
    parallel_calls: bool = True
    drop_oldest: bool = False
    allowed_tools: list[str] | None = None  # all are shown, but only these may be called
    continue_final: bool = False  # the reply goes on from the last message's content
    thinking_budget: int | None = None  # tokens
    images: list[ImageInput] = []  # in the order in which `turns` has them

    def text(self) -> str:
        return "\n".join(turn.get("content", "") for turn in json.loads(self.turns))


Prompt = str | list[int] | Chat | Pair


class SamplingOptions(Struct, omit_defaults=True):
    """The fields of `Sampling` that a request sets. None leaves one at the model's default."""

    seed: int
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: list[tuple[int, float]] | None = None
    logprobs: int | None = None
    allowed_token_ids: list[int] | None = None
    repeat_last_n: int | None = None


# A request, in tokens


class Sampling(Message, tag="Sampling"):
    """What the worker needs in order to sample a sequence's tokens."""

    temperature: float
    top_k: int
    top_p: float
    seed: int
    choice: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: list[tuple[int, float]] = []
    guided: bool = False  # whether the request's grammar constrains the tokens
    logprobs: int | None = None  # how many of the likeliest tokens to report
    allowed_token_ids: list[int] | bytes = []  # none stands for all; many are a bit each
    repeat_last_n: int = -1  # how many of the last tokens the repetition penalty sees; -1 is all


class Calling(Message, tag="Calling"):
    """How to find tool calls in a reply."""

    style: str  # the layout of its calls, or "harmony"; the request's `markup` has the rest
    names: list[str]
    parallel: bool
    types: dict[str, dict[str, list[str]]] = {}  # for pairs: each tool's arguments' JSON types


class SequenceRequest(Message, tag="Job"):
    """One choice of a request, with every default filled in."""

    id: str
    instance: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stop: list[str]
    end_tokens: list[int]
    echo: str | None = None  # the prompt's text, if the reply is to begin with it
    calling: Calling | None = None
    dimensions: int = 0  # of the embedding; 0 asks for none
    dropped_messages: int = 0
    thinking: Thinking = "no"
    cache_salt: str = ""  # the request's, with its caller
    caller: str = ""  # this and the next two are the request's
    skip_special_tokens: bool = True
    include_stop: bool = False
    markup: Markup | None = None  # None if the reply is all content
    pooling: PoolingTask | None = None
    whole: bool = False  # its tokens all see each other: it runs in one step, and is not cached
    images: list[Image] = []
    adapter: str = ""  # its digest

    @property
    def prompt_logprobs(self) -> bool:
        return self.echo is not None and self.sampling.logprobs is not None


class Grammar(Message, tag="Grammar"):
    text: str
    param: str  # the request's field to blame if the grammar cannot be used


class TokenizedRequest(Message, tag="Task"):
    """A request's sequences, with what they share written once."""

    id: str
    shared: SequenceRequest
    prompts: list[tuple[list[int], int, str | None]]  # each with its `max_tokens` and `echo`
    n: int
    grammar: Grammar | None = None
    priority: int = NORMAL
    trace: str = ""  # as in `Request`
    pixels: list[Pixels] = []  # for each of `shared.images`
    pooling: list[PoolingTask] = []  # one for each prompt, if it has `dimensions`

    def sequence_requests(self) -> Iterator[SequenceRequest]:
        """Yield `n` sequences a prompt. Choices count from 0, and on from there for a repeat."""
        index = 0
        seen: dict[tuple[int, ...], int] = {}
        for number, (prompt, max_tokens, echo) in enumerate(self.prompts):
            first = seen.get(key := tuple(prompt), 0)
            seen[key] = first + self.n
            for choice in range(first, first + self.n):
                yield replace(
                    self.shared,
                    id=make_sequence_id(self.id, index),
                    prompt=prompt,
                    max_tokens=max_tokens,
                    echo=echo,
                    pooling=self.pooling[number] if self.pooling else None,
                    sampling=replace(self.shared.sampling, choice=choice),
                )
                index += 1


# A reply


class Progress(Struct):
    """What the frontend has had of a sequence that has started."""

    cached_tokens: int
    tokens: list[int] = []
    prompt_logprobs: int = 0  # entries, with the first token's, which is empty


class FinishInfo(Message, tag="Ending"):
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    dropped_messages: int = 0
    early: bool = False  # the text ended the choice; the scheduler sees none, so needs an abort
    stop: str | None = None  # the stop string that ended it


class Logprob(Message, tag="Logprob"):
    token_id: int
    token_bytes: bytes = field(name="spelling")
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[int, bytes, float]]
    offset: int  # where the token begins in the text, in characters


class CallPart(Message, tag="CallPart"):
    """More of a tool call's arguments. A call's first part has the name."""

    index: int
    name: str | None
    arguments: str


class OutputDelta(NamedTuple):
    """One sequence's new output, as a rule one token. Sent as an array, as there are so many."""

    sequence_id: str
    token: int | None  # None for an echoed prompt, or a finish with no token
    text: str
    finish: FinishInfo | None = None
    logprobs: list[Logprob] | None = None
    calls: list[CallPart] | None = None
    embedding: bytes | None = None  # little-endian float32
    reasoning: str = ""
