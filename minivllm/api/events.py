"""A reply as the events of a stream: one for each piece, and for OpenAI's a last one with usage."""

from typing import Any, cast

from minivllm.api import logprobs, shapes
from minivllm.api.bodies import StreamOptions
from minivllm.api.formats import Format
from minivllm.api.results import call_id, usage
from minivllm.wire.messages import Chat, FinishInfo, OutputDelta


class Events:
    def __init__(self, form: Format, options: StreamOptions) -> None:
        self._format, self._request, self._options = form, form.request, options
        self._chat = first if isinstance(first := form.request.prompts[0], Chat) else None
        self._head = form.head("chat.completion.chunk" if self._chat else "text_completion")
        self._counts: dict[int, int] = {}  # of each choice's tokens so far
        self._several = form.request.choices > 1
        self._finishes: dict[int, FinishInfo] = {}

    @property
    def complete(self) -> bool:
        return len(self._finishes) == self._request.choices

    @property
    def counts(self) -> bool:
        """Whether each event says how many tokens came before it."""
        return self._format.native or bool(self._options.continuous_usage_stats)

    def of(self, index: int, piece: OutputDelta, prompt_tokens: int) -> list[Any]:
        """`index` is the choice's; `prompt_tokens` counts the prompts that have started."""
        first = index not in self._counts
        self._counts[index] = self._counts.get(index, 0) + (piece.token is not None)
        if piece.finish:
            self._finishes[index] = piece.finish
        if self._format.native:
            return [self._native(index, piece, prompt_tokens)]
        chunk = self._chat_chunk(index, piece, first) if self._chat else self._chunk(index, piece)
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._so_far(prompt_tokens)
        if piece.finish and self.complete and self._options.include_usage:
            return [chunk, {**self._head, "choices": [], "usage": self._usage()}]
        return [chunk]

    def _usage(self) -> shapes.Usage:
        return usage(self._finishes, self._request.n)

    def _so_far(self, prompt: int) -> shapes.Usage:
        made = sum(self._counts.values())
        return {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}

    def _chunk(self, index: int, piece: OutputDelta) -> shapes.Completion:
        choice = self._format.text_choice(index, piece.text, piece.logprobs, piece.finish)
        return cast(shapes.Completion, {**self._head, "choices": [choice]})

    def _chat_chunk(self, index: int, piece: OutputDelta, first: bool) -> shapes.ChatChunk:
        delta: shapes.Delta = {"role": "assistant"} if first else {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.text or not (piece.reasoning or (self._chat and self._chat.tools)):
            delta["content"] = piece.text
        if piece.calls:
            delta["tool_calls"] = _call_parts(piece)
        entries, reason = (
            self._format.chat_logprobs(piece.logprobs),
            self._format.reason(piece.finish),
        )
        chunk = cast(shapes.ChatChunk, self._head.copy())
        chunk["choices"] = [
            {"index": index, "delta": delta, "logprobs": entries, "finish_reason": reason}
        ]
        if piece.finish and piece.finish.dropped_messages:
            chunk["dropped_messages"] = piece.finish.dropped_messages
        return chunk

    def _native(self, index: int, piece: OutputDelta, prompt_tokens: int) -> shapes.NativeEvent:
        event: shapes.NativeEvent = {
            "id": self._request.id,
            "token": piece.text,
            "index": None if piece.token is None else self._counts[index] - 1,
            "finish_reason": self._format.reason(piece.finish),
        }
        if self._several:
            event["choice"] = index
        if piece.reasoning:
            event["reasoning_content"] = piece.reasoning
        if piece.logprobs:
            event["logprobs"] = logprobs.for_chat(piece.logprobs)
        if piece.calls:
            event["tool_calls"] = _call_parts(piece)
        if piece.finish and self.complete:
            event["usage"], event["seed"] = self._usage(), self._format.seed
            if piece.finish.dropped_messages:
                event["dropped_messages"] = piece.finish.dropped_messages
        elif self._options.continuous_usage_stats:
            event["usage"] = self._so_far(prompt_tokens)
        return event


def _call_parts(piece: OutputDelta) -> list[shapes.ToolCallPart]:
    parts: list[shapes.ToolCallPart] = []
    for call in piece.calls or ():
        part = shapes.ToolCallPart(index=call.index, function={"arguments": call.arguments})
        parts.append(part)
        if call.name is not None:
            part["id"], part["type"] = call_id(piece.sequence_id, call.index), "function"
            part["function"]["name"] = call.name
    return parts
