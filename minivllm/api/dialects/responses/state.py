"""A response as it grows: its status, its output items, and its record in the store."""

import time
from typing import cast

from pydantic_core import to_json

from minivllm.api.blocks import Block, Blocks, seal
from minivllm.api.checks import Json
from minivllm.api.dialects.responses import shapes
from minivllm.api.dialects.responses.body import ResponsesBody
from minivllm.api.dialects.responses.store import History, Record
from minivllm.api.dialects.responses.tools import CustomTool
from minivllm.api.logprobs import chat_logprobs
from minivllm.errors import RequestError

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseState:
    def __init__(self, body: ResponsesBody, model: str, record: Record, history: History) -> None:
        self.record = record
        self.blocks = Blocks()
        self.status: shapes.Status = "queued"
        self.summarized = body.reasoning.summary not in (None, "none")
        self._sealed = "reasoning.encrypted_content" in body.include
        self._history = history if body.store else None
        self._tools = {tool.function.function.name: tool for tool in body.offered}
        self._error: Json | None = None
        head = {"id": record.id, "object": "response", "created_at": int(time.time())}
        self._fixed = head | {"model": model} | body.settings()

    def advance(self, status: shapes.Status) -> shapes.Response:
        """Set the status, and store and return the response as it now is."""
        self.status = status
        response = self.response()
        if self._history:
            self.record.done = status not in ("queued", "in_progress")
            self.record.response = to_json(response)
            self.record.outputs = {item["id"]: to_json(item) for item in response["output"]}
            self._history.save(self.record)
        return response

    def finish(self) -> shapes.Response:
        cut = self.blocks.finish and self.blocks.finish.reason == "length"
        return self.advance("incomplete" if cut else "completed")

    def fail(self, error: RequestError) -> shapes.Response:
        if error.status == 499:
            return self.advance("cancelled")
        code = "invalid_prompt" if error.status == 400 else "server_error"  # the API has few
        self._error = {"code": code, "message": str(error)}
        return self.advance("failed")

    def save_events(self) -> None:
        """Count the record's last events against the store's limit."""
        if self._history and self.record.background:
            self._history.save(self.record)

    def response(self) -> shapes.Response:
        running = self.status in ("queued", "in_progress")
        cut = {"reason": "max_output_tokens"} if self.status == "incomplete" else None
        changing = {
            "status": self.status,
            "output": [] if running else [self.item(block) for block in self.blocks.found],
            "error": self._error,
            "incomplete_details": cut,
            "usage": self._usage(),
        }
        return cast(shapes.Response, self._fixed | changing)

    def item_id(self, block: Block) -> str:
        return self.record.item_id(ID_PREFIXES[block.kind], block.index)

    def is_custom(self, call: Block) -> bool:
        return call.name in self._tools and isinstance(self._tools[call.name].given, CustomTool)

    def item(self, block: Block, begun: bool = False) -> Json:
        """Return a block's output item. One that has only `begun` has no parts yet."""
        status = "in_progress" if begun else "completed" if block.complete else "incomplete"
        head = {"id": self.item_id(block), "status": status}
        if block.kind == "call":
            return head | self._call(block)
        content = [] if begun else [content_part(block)]
        if block.kind == "text":
            return {**head, "type": "message", "role": "assistant", "content": content}
        summary = [summary_part(block)] if self.summarized and not begun else []
        sealed = {"encrypted_content": seal(block.text)} if self._sealed and not begun else {}
        return {**head, "type": "reasoning", "summary": summary, "content": content, **sealed}

    def _call(self, block: Block) -> Json:
        call: Json = {"call_id": block.call_id, "name": block.name}
        if (tool := self._tools.get(block.name)) and tool.namespace:
            call |= {"name": tool.given.name, "namespace": tool.namespace}
        if not self.is_custom(block):
            return call | {"type": "function_call", "arguments": block.text}
        text = block.arguments().get("input")
        return call | {
            "type": "custom_tool_call",
            "input": text if isinstance(text, str) else block.text,
        }

    def _usage(self) -> shapes.ResponseUsage | None:
        if not (end := self.blocks.finish):
            return None
        return {
            "input_tokens": end.prompt_tokens,
            "input_tokens_details": {"cached_tokens": end.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": end.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.blocks.reasoning_tokens},
            "total_tokens": end.prompt_tokens + end.completion_tokens,
        }


def content_part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    logprobs = chat_logprobs([each for piece in block.logprobs for each in piece])
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}


def summary_part(block: Block) -> Json:
    """No second model shortens the reasoning, so its summary is all of it."""
    return {"type": "summary_text", "text": block.text}
