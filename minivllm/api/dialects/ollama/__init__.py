"""Ollama's API: chat, generate and embed. Its streams are lines of JSON."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pydantic_core import to_json

from minivllm.api.blocks import Block, Blocks
from minivllm.api.checks import Json
from minivllm.api.dialects.base import ModelEndpoint, StreamWriter
from minivllm.api.dialects.ollama import bodies, shapes
from minivllm.api.dialects.ollama.shapes import error_json
from minivllm.api.logprobs import chat_logprobs
from minivllm.api.results import Choice, total_usage
from minivllm.api.served import Catalog, Served, timestamp
from minivllm.api.unsupported import ANYWHERE
from minivllm.errors import RequestError
from minivllm.wire.messages import FinishInfo, OutputDelta

NDJSON = "application/x-ndjson"


class OllamaEndpoint(ModelEndpoint):
    error_type = shapes.OllamaError
    error = staticmethod(error_json)
    loads_model = True

    def __init__(self, fields: Any, request_id: str, catalog: Catalog) -> None:
        self._arrived = time.monotonic()
        super().__init__(fields, request_id, catalog)

    def _nanoseconds_to(self, moment: float) -> int:
        return round(1e9 * (moment - self._arrived))


class Generation(OllamaEndpoint):
    body: bodies.OllamaBody
    reply_type = shapes.OllamaReply
    event_type = shapes.OllamaReply
    event_media = NDJSON
    unsupported = ANYWHERE | {"template": ("",), "context": ([],)}

    def reply(self, result: list[Choice]) -> shapes.OllamaReply:
        [choice] = result
        line = self.line(choice.deltas, Blocks())
        return line | self.ending(choice.finish, choice.began_at)

    def stream(self, accept: str) -> StreamWriter | None:
        return None if self.body.stream is False else LineWriter(self)

    def line(self, deltas: list[OutputDelta], blocks: Blocks) -> shapes.OllamaReply:
        """Return what these deltas add. A call comes whole, so one that is cut never comes."""
        steps = (step for delta in deltas for step in blocks.add(delta))
        calls = [b for step, b in steps if step == "close" and b.kind == "call" and b.complete]
        text = "".join(delta.text for delta in deltas)
        thinking = "".join(delta.reasoning for delta in deltas)
        line: shapes.OllamaReply = {"model": self.model, "created_at": timestamp(time.time())}
        line |= self._content(text, thinking, [_call(block, blocks.found) for block in calls])
        if logprobs := [each for delta in deltas for each in delta.logprobs or ()]:
            line["logprobs"] = chat_logprobs(logprobs)
        line["done"] = False
        return line

    def ending(self, finish: FinishInfo, first_token_at: float) -> shapes.OllamaReply:
        total = self._nanoseconds_to(time.monotonic())
        prompt = self._nanoseconds_to(first_token_at)
        return {
            "done": True,
            "done_reason": "length" if finish.reason == "length" else "stop",
            "total_duration": total,
            "load_duration": 0,
            "prompt_eval_count": finish.prompt_tokens,
            "prompt_eval_duration": prompt,
            "eval_count": finish.completion_tokens,
            "eval_duration": max(1, total - prompt),  # clients divide by it
        }

    def _answer(self, served: Served) -> Mapping[str, Any] | None:
        if not self.body.is_empty():
            return None
        return {**self.line([], Blocks()), "done": True, "done_reason": "load"}

    def _content(self, text: str, thinking: str, calls: list[Json]) -> shapes.OllamaReply:
        raise NotImplementedError


def _call(call: Block, blocks: Iterable[Block]) -> Json:
    index = sum(block.kind == "call" and block.index < call.index for block in blocks)
    function = {"index": index, "name": call.name, "arguments": call.arguments()}
    return {"id": call.call_id, "function": function}


class Chat(Generation):
    summary = "Continue a conversation, in Ollama's form."
    body_type = bodies.OllamaChatBody

    def _content(self, text: str, thinking: str, calls: list[Json]) -> shapes.OllamaReply:
        message: shapes.OllamaAssistantMessage = {"role": "assistant", "content": text}
        if thinking:
            message["thinking"] = thinking
        if calls:
            message["tool_calls"] = calls
        return {"message": message}


class Generate(Generation):
    summary = "Answer a prompt, in Ollama's form."
    body_type = bodies.OllamaGenerateBody
    field_names: ClassVar = {"messages": "prompt"}

    def _content(self, text: str, thinking: str, calls: list[Json]) -> shapes.OllamaReply:
        return {"response": text, "thinking": thinking} if thinking else {"response": text}


class LineWriter(StreamWriter):
    content_type = NDJSON

    def __init__(self, endpoint: Generation) -> None:
        self._endpoint = endpoint
        self._blocks = Blocks()
        self._first_token_at = 0.0

    def keep_alive(self) -> bytes:
        return _framed(self._endpoint.line([], self._blocks))

    def delta(self, index: int, delta: OutputDelta, prompt_tokens: int) -> bytes:
        self._first_token_at = self._first_token_at or time.monotonic()
        line = self._endpoint.line([delta], self._blocks)
        news = delta.text or delta.reasoning or delta.logprobs
        return _framed(line) if news or "tool_calls" in line.get("message", ()) else b""

    def error(self, error: RequestError) -> bytes:
        return _framed(error_json(error))

    def end(self) -> bytes:
        """The last line has no content, since some clients read only its counts."""
        assert self._blocks.finish
        ending = self._endpoint.ending(self._blocks.finish, self._first_token_at)
        return _framed(self._endpoint.line([], self._blocks) | ending)


def _framed(line: Mapping[str, Any]) -> bytes:
    return to_json(line, ensure_ascii=True) + b"\n"


class Embed(OllamaEndpoint):
    summary = "Embed texts, in Ollama's form."
    body_type = bodies.EmbedBody
    reply_type = shapes.OllamaEmbeddings

    def reply(self, result: list[Choice]) -> shapes.OllamaEmbeddings:
        return {
            "model": self.model,
            "embeddings": [choice.vector() for choice in result],
            "total_duration": self._nanoseconds_to(time.monotonic()),
            "load_duration": 0,
            "prompt_eval_count": total_usage(result, 1)["prompt_tokens"],
        }

    def _answer(self, served: Served) -> Mapping[str, Any] | None:
        return None if self.body.input else self.reply([])


class OlderEmbed(OllamaEndpoint):
    summary = "Embed one text, in Ollama's older form."
    body_type = bodies.OlderEmbedBody
    reply_type = shapes.OllamaEmbedding
    field_names: ClassVar = {"input": "prompt"}

    def reply(self, result: list[Choice]) -> shapes.OllamaEmbedding:
        return {"embedding": result[0].vector()}

    def _answer(self, served: Served) -> Mapping[str, Any] | None:
        return None if self.body.prompt else {"embedding": []}
