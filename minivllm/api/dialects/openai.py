"""OpenAI's API: completions, chat completions and the list of models."""

import time
from typing import ClassVar, cast

from pydantic_core import to_json

from minivllm.api import bodies, shapes
from minivllm.api.checks import Json
from minivllm.api.dialects.base import ModelEndpoint, StreamWriter, sse_data
from minivllm.api.logprobs import chat_logprobs, text_logprobs
from minivllm.api.results import Choice, StreamUsage, call_id, total_usage
from minivllm.api.served import Catalog, Served
from minivllm.api.unsupported import ANYWHERE, WITHOUT_A_TEMPLATE
from minivllm.wire.messages import FinishInfo, FinishReason, Logprob, OutputDelta

_MARK = "\0"  # stands for the text in a chunk's template


class Generation(ModelEndpoint):
    """What completions and chat completions share."""

    body: bodies.GenerationBody
    chunk_object: ClassVar[str]
    stop_sequence_reason: ClassVar[FinishReason] = "stop"

    def stream(self, accept: str) -> StreamWriter | None:
        return ChunkWriter(self) if self.body.stream else None

    def chunk(self, index: int, delta: OutputDelta, first: bool) -> Json:
        """Return the fields of a stream's chunk that follow its head."""
        raise NotImplementedError

    def finish_reason(self, finish: FinishInfo | None) -> FinishReason | None:
        if finish is None:
            return None
        return self.stop_sequence_reason if finish.reason == "stop_sequence" else finish.reason


class Completions(Generation):
    summary = "Continue prompts, in OpenAI's form."
    body_type = bodies.CompletionBody
    reply_type: ClassVar[type] = shapes.Completion
    event_type: ClassVar[type] = shapes.Completion
    unsupported = ANYWHERE | WITHOUT_A_TEMPLATE
    default_max_tokens = 16
    chunk_object = "text_completion"

    def reply(self, result: list[Choice]) -> shapes.Completion:
        choices = [self._choice(i, c.text, c.logprobs, c.finish) for i, c in enumerate(result)]
        usage = total_usage(result, self.request.n)
        return {**head(self, "text_completion"), "choices": choices, "usage": usage}

    def chunk(self, index: int, delta: OutputDelta, first: bool) -> Json:
        return {"choices": [self._choice(index, delta.text, delta.logprobs or [], delta.finish)]}

    def _choice(
        self, index: int, text: str, entries: list[Logprob], finish: FinishInfo | None
    ) -> shapes.TextChoice:
        found = None if self.request.sampling.logprobs is None else text_logprobs(entries)
        reason = self.finish_reason(finish)
        return {"index": index, "text": text, "logprobs": found, "finish_reason": reason}


class ChatCompletions(Generation):
    summary = "Continue a conversation, in OpenAI's form."
    body: bodies.ChatBody
    body_type = bodies.ChatBody
    reply_type = shapes.ChatCompletion
    event_type: ClassVar[type] = shapes.ChatChunk
    unsupported = ANYWHERE | {"echo": ()}
    chunk_object = "chat.completion.chunk"

    def reply(self, result: list[Choice]) -> shapes.ChatCompletion:
        reply = cast(shapes.ChatCompletion, head(self, "chat.completion"))
        reply["choices"] = [self._choice(index, choice) for index, choice in enumerate(result)]
        reply["usage"] = total_usage(result, self.request.n)
        if dropped := result[0].finish.dropped_messages:
            reply["dropped_messages"] = dropped
        return reply

    def chunk(self, index: int, delta: OutputDelta, first: bool) -> Json:
        message: shapes.Delta = {"role": "assistant"} if first else {}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.text or not (delta.reasoning or self.body.tools):
            message["content"] = delta.text
        if delta.calls:
            message["tool_calls"] = tool_call_parts(delta)
        choice: shapes.ChatChunkChoice = {
            "index": index,
            "delta": message,
            "logprobs": self._logprobs(delta.logprobs or []),
            "finish_reason": self.finish_reason(delta.finish),
        }
        if delta.finish and delta.finish.dropped_messages:
            return {"choices": [choice], "dropped_messages": delta.finish.dropped_messages}
        return {"choices": [choice]}

    def _choice(self, index: int, choice: Choice) -> shapes.ChatChoice:
        message: shapes.AssistantMessage = {"role": "assistant", "content": choice.text}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        for call in choice.calls:
            function = shapes.FunctionCall(name=call.name, arguments=call.arguments)
            calls = message.setdefault("tool_calls", [])
            calls.append({"id": call.id, "type": "function", "function": function})
        if choice.calls and not choice.text:
            message["content"] = None
        entries = self._logprobs(choice.logprobs)
        reason = self.finish_reason(choice.finish)
        return {"index": index, "message": message, "logprobs": entries, "finish_reason": reason}

    def _logprobs(self, entries: list[Logprob]) -> shapes.ChatLogprobs | None:
        wanted = self.request.sampling.logprobs is not None
        return {"content": chat_logprobs(entries)} if wanted else None


class ChunkWriter(StreamWriter):
    """A chunk for each delta, one with the usage if that was asked for, and `[DONE]`."""

    def __init__(self, endpoint: Generation) -> None:
        self._endpoint = endpoint
        self._options = endpoint.body.stream_options
        self._head = head(endpoint, endpoint.chunk_object)
        self._usage = StreamUsage(endpoint.request)
        # Most of a choice's chunks differ only in their text, so the rest is encoded once.
        self._templates: dict[int, tuple[bytes, bytes, bytes]] = {}

    def delta(self, index: int, delta: OutputDelta, prompt_tokens: int) -> bytes:
        plain = delta.text and not (
            delta.finish or delta.logprobs or delta.calls or delta.reasoning
        )
        if plain and (template := self._templates.get(index)):
            return template[0] + to_json(delta.text, ensure_ascii=True) + template[2]
        chunk = self._chunk(index, delta, first=index not in self._usage.tokens)
        self._usage.add(index, delta)
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage.so_far(prompt_tokens)
        elif plain:
            marked = self._chunk(index, delta._replace(text=_MARK), first=False)
            self._templates[index] = sse_data(marked).rpartition(to_json(_MARK))
        if delta.finish and self._options.include_usage and (usage := self._usage.final()):
            return sse_data(chunk) + sse_data({**self._head, "choices": [], "usage": usage})
        return sse_data(chunk)

    def end(self) -> bytes:
        return b"data: [DONE]\n\n"

    def _chunk(self, index: int, delta: OutputDelta, first: bool) -> Json:
        return {**self._head, **self._endpoint.chunk(index, delta, first)}


def model_card(served: Served) -> shapes.ModelCard:
    card = shapes.ModelCard(
        id=served.name, object="model", created=served.since, owned_by="minivllm"
    )
    if served.loaded:
        card["root"] = served.loaded.model
        card["max_model_len"] = served.loaded.max_model_len
    if served.base:
        card["parent"] = served.base
    return card


def list_models(catalog: Catalog) -> shapes.Models:
    return {"object": "list", "data": list(map(model_card, catalog.models))}


def tool_call_parts(delta: OutputDelta) -> list[shapes.ToolCallPart]:
    parts = []
    for call in delta.calls or ():
        part = shapes.ToolCallPart(index=call.index, function={"arguments": call.arguments})
        if call.name is not None:
            part["id"] = call_id(delta.sequence_id, call.index)
            part["type"] = "function"
            part["function"]["name"] = call.name
        parts.append(part)
    return parts


def head(endpoint: ModelEndpoint, kind: str) -> shapes.Head:
    now = int(time.time())
    return {"id": endpoint.request.id, "object": kind, "created": now, "model": endpoint.model}
