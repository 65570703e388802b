"""OpenAI's Responses API."""

import json
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import TypeAdapter
from pydantic_core import to_json

from minivllm.api.checks import MAX_BODY_BYTES, MAX_MESSAGES, invalid
from minivllm.api.dialects.base import ModelEndpoint, StreamWriter
from minivllm.api.dialects.responses import shapes
from minivllm.api.dialects.responses.body import ResponsesBody
from minivllm.api.dialects.responses.events import EventWriter
from minivllm.api.dialects.responses.items import InputItem, Item, ItemReference
from minivllm.api.dialects.responses.state import ResponseState
from minivllm.api.dialects.responses.store import History, Record, ResponseStore
from minivllm.api.results import Choice
from minivllm.api.served import Catalog
from minivllm.api.unsupported import ANYWHERE
from minivllm.wire.messages import Request

_STORED_ITEM: TypeAdapter[Any] = TypeAdapter(InputItem)


class CreateResponse(ModelEndpoint):
    summary = "Continue a conversation, in the form of OpenAI's Responses."
    body: ResponsesBody
    body_type = ResponsesBody
    reply_type = shapes.Response
    event_type = shapes.Event
    unsupported = ANYWHERE | {"conversation": (), "prompt": (), "context_management": ([],)}
    field_names: ClassVar = {"messages": "input", "max_tokens": "max_output_tokens"}

    def __init__(
        self, fields: Any, request_id: str, catalog: Catalog, history: History | None = None
    ) -> None:
        """With no `history`, as in a batch, nothing is stored and nothing can be referred to."""
        self._history = history or History(ResponseStore(0), "")
        super().__init__(fields, request_id, catalog)

    def reply(self, result: list[Choice]) -> shapes.Response:
        self.state.blocks.extend(result[0].deltas)
        return self.state.finish()

    def stream(self, accept: str) -> StreamWriter | None:
        return EventWriter(self.state) if self.body.stream else None

    def _message(self, request_id: str) -> Request:
        record = Record(request_id.replace("req-", "resp_"), self.body.background)
        items: list[Item] = []
        size = 0
        for item, stored in self._input():
            if item.id is None or item.id in record.inputs:
                item = item.model_copy(update={"id": record.item_id("in", f"i{len(items)}")})
                stored = None
            record.inputs[str(item.id)] = stored = stored or to_json(item.listed())
            items.append(item)
            if (size := size + len(stored)) > 2 * MAX_BODY_BYTES or len(items) > MAX_MESSAGES:
                limits = f"{MAX_MESSAGES} items or {2 * MAX_BODY_BYTES} bytes"
                raise invalid("input", f"with what it refers to, it has over {limits}")
        if not items:
            raise invalid("input", "it is required, unless there is a previous_response_id")
        self.state = ResponseState(self.body, self.model, record, self._history)
        return self.body.request(request_id, items)

    def _input(self) -> Iterator[tuple[Item, bytes | None]]:
        """Yield the whole conversation. An item from the store comes with its JSON."""
        if previous := self.body.previous_response_id:
            yield from map(_recalled, self._history.conversation(previous).values())
        for item in self.body.input:
            if isinstance(item, ItemReference):
                yield _recalled(self._history.item(item.id))
            else:
                yield item, None


def _recalled(stored: bytes) -> tuple[Item, bytes]:
    return _STORED_ITEM.validate_python(json.loads(stored)), stored
