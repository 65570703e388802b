"""A response as a stream of numbered events."""

from collections.abc import Iterator

from minivllm.api.blocks import Block, Step
from minivllm.api.checks import Json
from minivllm.api.dialects.base import StreamWriter, sse_event
from minivllm.api.dialects.responses import shapes
from minivllm.api.dialects.responses.state import ResponseState, content_part, summary_part
from minivllm.api.logprobs import chat_logprobs
from minivllm.errors import RequestError
from minivllm.wire.messages import OutputDelta

Events = Iterator[tuple[str, Json]]


class EventWriter(StreamWriter):
    def __init__(self, state: ResponseState) -> None:
        self._state = state
        self._count = 0

    def queue(self) -> bytes:
        """Return the first events of a response in the background."""
        response = self._state.advance("queued")
        return self._event("created", response=response) + self._event("queued", response=response)

    def start(self, prompt_tokens: int, cached_tokens: int) -> bytes:
        response = self._state.advance("in_progress")
        created = b"" if self._count else self._event("created", response=response)
        return created + self._event("in_progress", response=response)

    def keep_alive(self) -> bytes:
        """Codex counts only events as signs of life, and no comments."""
        return self._event("in_progress", response=self._state.response())

    def delta(self, index: int, delta: OutputDelta, prompt_tokens: int) -> bytes:
        return b"".join(
            self._event(name, output_index=block.index, **fields)
            for step, block in self._state.blocks.add(delta)
            for name, fields in self._item_events(step, block)
        )

    def error(self, error: RequestError) -> bytes:
        return self._last(self._state.fail(error))

    def end(self) -> bytes:
        return self._last(self._state.finish())

    def _last(self, response: shapes.Response) -> bytes:
        status = response["status"]  # the API has no event named for "cancelled"
        event = self._event("incomplete" if status == "cancelled" else status, response=response)
        self._state.save_events()
        return event

    def _event(self, name: str, /, **fields: object) -> bytes:
        event = sse_event({"type": f"response.{name}", "sequence_number": self._count, **fields})
        self._count += 1
        if self._state.record.background:
            self._state.record.events.append(event)
        return event

    def _item_events(self, step: Step, block: Block) -> Events:
        state = self._state
        if step == "open":
            yield "output_item.added", {"item": state.item(block, begun=True)}
        if block.kind == "call":
            inner = self._call_events(step, block)
        elif block.kind == "reasoning" and state.summarized:  # not both, or clients show it twice
            inner = _summary_events(step, block)
        else:
            inner = _content_events(step, block)
        yield from ((name, {"item_id": state.item_id(block), **fields}) for name, fields in inner)
        if step == "close":
            yield "output_item.done", {"item": state.item(block)}

    def _call_events(self, step: Step, block: Block) -> Events:
        if not self._state.is_custom(block):
            if step == "add":
                yield "function_call_arguments.delta", {"delta": block.pieces[-1]}
            elif step == "close":
                name = self._state.item(block)["name"]
                yield "function_call_arguments.done", {"name": name, "arguments": block.text}
        elif step == "close":  # the input is a string inside JSON, which is read once it is whole
            text = self._state.item(block)["input"]
            yield "custom_tool_call_input.delta", {"delta": text}
            yield "custom_tool_call_input.done", {"input": text}


def _content_events(step: Step, block: Block) -> Events:
    at = {"content_index": 0}
    name = "output_text" if block.kind == "text" else "reasoning_text"
    if step == "open":
        yield "content_part.added", {**at, "part": content_part(block)}
    elif step == "add":
        scored = {"logprobs": chat_logprobs(block.logprobs[-1])} if block.kind == "text" else {}
        yield f"{name}.delta", {**at, "delta": block.pieces[-1], **scored}
    else:
        part = content_part(block)
        whole = {key: part[key] for key in ("text", "logprobs") if key in part}
        yield f"{name}.done", at | whole
        yield "content_part.done", {**at, "part": part}


def _summary_events(step: Step, block: Block) -> Events:
    at = {"summary_index": 0}
    if step == "open":
        yield "reasoning_summary_part.added", {**at, "part": summary_part(block)}
    elif step == "add":
        yield "reasoning_summary_text.delta", {**at, "delta": block.pieces[-1]}
    else:
        yield "reasoning_summary_text.done", {**at, "text": block.text}
        yield "reasoning_summary_part.done", {**at, "part": summary_part(block)}
