"""The items of a response's input, and the conversation that they stand for."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from minivllm.api.blocks import unseal
from minivllm.api.checks import Checked, Json, Text, by_type, invalid
from minivllm.api.conversation import (
    PART_LIST,
    ChatMessage,
    PastCall,
    Piece,
    RefusalPart,
    assistant_message,
    joined,
)
from minivllm.api.dialects.responses.tools import flat_name
from minivllm.api.images import Detail, Url, from_url


class ItemText(Checked):
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: Text

    def piece(self) -> str:
        return self.text


class ItemImage(Checked):
    type: Literal["input_image"]
    file_id: None = Field(default=None, description="Not supported: use `image_url`.")
    image_url: Url
    detail: Detail = "auto"

    @field_validator("file_id", mode="before")
    @classmethod
    def _no_files(cls, _: Any) -> None:
        raise ValueError("this server stores no files; give an image_url")

    def piece(self) -> Piece:
        return from_url(self.image_url, self.detail)


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Part = ItemText | RefusalPart | ItemImage
_Parts = Annotated[list[Annotated[Part, by_type(Part)]], PART_LIST]
Parts = Annotated[_Parts, BeforeValidator(_as_parts, json_schema_input_type=str | _Parts)]


def _texts(parts: list[Part]) -> list[str]:
    texts = [part.piece() for part in parts if not isinstance(part, ItemImage)]
    if len(texts) < len(parts):
        raise invalid("input", "only users and tools can give images")
    return texts


def _listed(parts: list[Part], text: Json) -> list[Json]:
    """`text` has the other fields of a part with text."""
    return [
        p.model_dump(exclude_none=True) if isinstance(p, ItemImage) else text | {"text": p.piece()}
        for p in parts
    ]


class BaseItem(Checked):
    id: Text | None = None

    def listed(self) -> Json:
        """Return the item as `input_items` shows it."""
        return self.model_dump(exclude_none=True, serialize_as_any=True) | {"status": "completed"}


class MessageItem(BaseItem):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def listed(self) -> Json:
        ours = self.role == "assistant"
        part: Json = {"type": "output_text", "annotations": []} if ours else {"type": "input_text"}
        return super().listed() | {"content": _listed(self.content, part)}


class ReasoningItem(BaseItem):
    type: Literal["reasoning"]
    summary: Parts = []
    content: Parts = []
    encrypted_content: Text | None = None

    def text(self) -> str:
        whole = joined(_texts(self.content)) or unseal(self.encrypted_content or "")
        return whole or joined(_texts(self.summary))


class FunctionCallItem(BaseItem):
    type: Literal["function_call"]
    call_id: Text
    name: Text
    namespace: Text | None = None
    arguments: Text = ""

    def call(self) -> PastCall:
        return PastCall.of(self.call_id, flat_name(self.namespace, self.name), self.arguments)


class CustomCallItem(BaseItem):
    type: Literal["custom_tool_call"]
    call_id: Text
    name: Text
    namespace: Text | None = None
    input: Text = ""

    def call(self) -> PastCall:
        name = flat_name(self.namespace, self.name)
        return PastCall.of(self.call_id, name, {"input": self.input})


class CallOutputItem(BaseItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Text
    output: Parts

    def listed(self) -> Json:
        if any(isinstance(part, ItemImage) for part in self.output):
            return super().listed() | {"output": _listed(self.output, {"type": "input_text"})}
        return super().listed() | {"output": joined(_texts(self.output))}


class HostedCallItem(BaseItem):
    """A call that another server ran itself. The model is not shown it, nor its tool."""

    type: Literal[
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "image_generation_call",
        "mcp_list_tools",
    ]


class ItemReference(Checked):
    type: Literal["item_reference"] = "item_reference"
    id: Text


Item = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | HostedCallItem
)


def _typed(item: Any) -> Any:
    """An item with no type is a message, unless it has nothing but an id."""
    untyped = isinstance(item, dict) and item.get("type") is None
    return (
        item | {"type": "item_reference"} if untyped and item.keys() - {"type"} == {"id"} else item
    )


InputItem = Annotated[
    Item | ItemReference, by_type(Item | ItemReference, "message"), BeforeValidator(_typed)
]


class _Turn:
    """The items that make one turn of the assistant's."""

    def __init__(self) -> None:
        self.reasoning: list[str] = []
        self.texts: list[str] = []
        self.calls: list[PastCall] = []

    def flush(self) -> Iterator[ChatMessage]:
        if any(self.reasoning) or self.texts or self.calls:
            yield assistant_message(self.reasoning, self.texts, self.calls)
        self.reasoning, self.texts, self.calls = [], [], []


def turns(items: Iterable[Item]) -> Iterator[ChatMessage]:
    turn = _Turn()
    for item in items:
        match item:
            case FunctionCallItem() | CustomCallItem():
                turn.calls.append(item.call())
            case ReasoningItem() | MessageItem(role="assistant"):
                if turn.texts and not turn.calls:  # calls stay beside their results
                    yield from turn.flush()
                if isinstance(item, ReasoningItem):
                    turn.reasoning.append(item.text())
                else:
                    turn.texts += _texts(item.content)
            case MessageItem():
                yield from turn.flush()
                yield ChatMessage.of(item.role, (part.piece() for part in item.content))
            case CallOutputItem():
                yield from turn.flush()
                yield ChatMessage.of("tool", (part.piece() for part in item.output), item.call_id)
    yield from turn.flush()
