"""minivllm's own API: OpenAI's bodies and replies with more fields, and an event for each token."""

from minivllm.api import shapes
from minivllm.api.dialects import openai
from minivllm.api.dialects.base import Endpoint, StreamWriter, sse_data
from minivllm.api.logprobs import chat_logprobs
from minivllm.api.results import Choice, StreamUsage
from minivllm.api.tokenizing import DetokenizeBody, TokenizeBody
from minivllm.api.unsupported import ANYWHERE
from minivllm.wire.messages import OutputDelta


def _stream(endpoint: openai.Generation, accept: str) -> StreamWriter | None:
    stream = endpoint.body.stream
    wanted = "text/event-stream" in accept.lower() if stream is None else stream
    return TokenWriter(endpoint) if wanted else None


class Generate(openai.Completions):
    summary = "Continue prompts."
    reply_type = shapes.NativeCompletion
    event_type = shapes.NativeEvent
    default_max_tokens = 512
    stop_sequence_reason = "stop_sequence"
    stream = _stream

    def reply(self, result: list[Choice]) -> shapes.NativeCompletion:
        reply = super().reply(result)
        return {
            **reply,
            "text": result[0].text,
            "generated": result[0].text,
            "tokens_generated": reply["usage"]["completion_tokens"],
            "seed": self.request.sampling.seed,
        }


class Chat(openai.ChatCompletions):
    summary = "Continue a conversation."
    event_type = shapes.NativeEvent
    stop_sequence_reason = "stop_sequence"
    stream = _stream

    def reply(self, result: list[Choice]) -> shapes.ChatCompletion:
        reply = super().reply(result)
        reply["seed"] = self.request.sampling.seed
        if dropped := reply.pop("dropped_messages", 0):  # stays the last key
            reply["dropped_messages"] = dropped
        return reply


class Tokenize(Endpoint):
    summary = "Turn text or a conversation into ids."
    body_type = TokenizeBody
    reply_type = shapes.Tokenized
    unsupported = ANYWHERE


class Detokenize(Endpoint):
    summary = "Turn ids into text."
    body_type = DetokenizeBody
    reply_type = shapes.Detokenized
    unsupported = ANYWHERE


class TokenWriter(StreamWriter):
    """An event for each delta. The last has the usage and the seed."""

    def __init__(self, endpoint: openai.Generation) -> None:
        self._endpoint = endpoint
        self._request = endpoint.request
        self._several = endpoint.request.choices > 1
        self._continuous_usage = endpoint.body.stream_options.continuous_usage_stats
        self._usage = StreamUsage(endpoint.request)

    def delta(self, index: int, delta: OutputDelta, prompt_tokens: int) -> bytes:
        self._usage.add(index, delta)
        event: shapes.NativeEvent = {
            "id": self._request.id,
            "token": delta.text,
            "index": None if delta.token is None else self._usage.tokens[index] - 1,
            "finish_reason": self._endpoint.finish_reason(delta.finish),
        }
        if self._several:
            event["choice"] = index
        if delta.reasoning:
            event["reasoning_content"] = delta.reasoning
        if delta.logprobs:
            event["logprobs"] = chat_logprobs(delta.logprobs)
        if delta.calls:
            event["tool_calls"] = openai.tool_call_parts(delta)
        if delta.finish and (usage := self._usage.final()):
            event["usage"] = usage
            event["seed"] = self._request.sampling.seed
            if delta.finish.dropped_messages:
                event["dropped_messages"] = delta.finish.dropped_messages
        elif self._continuous_usage:
            event["usage"] = self._usage.so_far(prompt_tokens)
        return sse_data(event)
