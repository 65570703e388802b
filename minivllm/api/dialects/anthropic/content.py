"""Anthropic's messages and their blocks, and the conversation that they stand for."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from minivllm.api.blocks import unseal
from minivllm.api.checks import Checked, Text, by_type, invalid
from minivllm.api.conversation import (
    PART_LIST,
    Arguments,
    ChatMessage,
    PastCall,
    Piece,
    assistant_message,
    joined,
)
from minivllm.api.images import Url, from_base64, from_url
from minivllm.wire.messages import ImageInput

# Claude Code's first system block. It is no instruction, and differs between conversations.
BILLING_HEADER = "x-anthropic-billing-header:"


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextBlock(Checked):
    type: Literal["text"]
    text: Text


class TextSource(Checked):
    type: Literal["text"]
    data: Text


class DocumentBlock(Checked):
    type: Literal["document"]
    source: Annotated[TextSource, by_type(TextSource)]
    title: Text = ""
    context: Text = ""

    @property
    def text(self) -> str:
        return joined(filter(None, (self.title, self.context, self.source.data)))


class ToolReference(Checked):
    """A result of the client's own search among its tools."""

    type: Literal["tool_reference"]
    tool_name: Text

    @property
    def text(self) -> str:
        return self.tool_name


class Base64Source(Checked):
    """Its `media_type` is not read: the file says what it is."""

    type: Literal["base64"]
    data: Text


class UrlSource(Checked):
    type: Literal["url"]
    url: Url


class ImageBlock(Checked):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, by_type(Base64Source | UrlSource)]

    def image(self) -> ImageInput:
        source = self.source
        return from_url(source.url) if isinstance(source, UrlSource) else from_base64(source.data)


Readable = TextBlock | DocumentBlock | ToolReference
_Texts = Annotated[list[Annotated[Readable, by_type(Readable)]], PART_LIST]
Texts = Annotated[_Texts, BeforeValidator(_as_blocks, json_schema_input_type=str | _Texts)]
Shown = Readable | ImageBlock
_Shown = Annotated[list[Annotated[Shown, by_type(Shown)]], PART_LIST]


def _pieces(blocks: Iterable[Shown]) -> list[Piece]:
    return [block.image() if isinstance(block, ImageBlock) else block.text for block in blocks]


class ThinkingBlock(Checked):
    type: Literal["thinking", "redacted_thinking"]
    thinking: Text = ""
    signature: str = ""


class ToolUseBlock(Checked):
    type: Literal["tool_use"]
    id: Text
    name: Text
    input: Arguments = {}


class ToolResultBlock(Checked):
    type: Literal["tool_result"]
    tool_use_id: Text
    content: Annotated[
        _Shown, BeforeValidator(_as_blocks, json_schema_input_type=str | _Shown)
    ] = []
    is_error: bool = False

    def message(self) -> ChatMessage:
        pieces = _pieces(self.content)
        if self.is_error:
            first = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
            pieces.insert(0, f"Error: {first}")
        return ChatMessage.of("tool", pieces, self.tool_use_id)


AnyBlock = TextBlock | DocumentBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
_Content = Annotated[list[Annotated[AnyBlock, by_type(AnyBlock)]], PART_LIST]


class InputMessage(Checked):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Content, BeforeValidator(_as_blocks, json_schema_input_type=str | _Content)]

    def turns(self) -> Iterator[ChatMessage]:
        """Yield one turn for an assistant. Another role's tool results are turns of their own."""
        ours = self.role == "assistant"
        refused = ToolResultBlock | ImageBlock if ours else ToolUseBlock | ThinkingBlock
        for block in self.content:
            if isinstance(block, refused):
                raise invalid("messages", f"the role {self.role} cannot have a {block.type} block")
        if ours:
            yield self._assistant_turn()
            return
        for _, group in groupby(self.content, lambda block: block.type == "tool_result"):
            blocks = list(group)
            yield from (block.message() for block in blocks if isinstance(block, ToolResultBlock))
            if pieces := _pieces(block for block in blocks if isinstance(block, Shown)):
                yield ChatMessage.of(self.role, pieces)

    def _assistant_turn(self) -> ChatMessage:
        blocks = self.content
        thoughts = [
            b.thinking or unseal(b.signature) for b in blocks if isinstance(b, ThinkingBlock)
        ]
        calls = [PastCall.of(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUseBlock)]
        texts = [b.text for b in blocks if isinstance(b, TextBlock | DocumentBlock)]
        return assistant_message(thoughts, texts, calls)


def system_turns(system: list[Readable]) -> list[ChatMessage]:
    texts = [block.text for block in system]
    if texts and texts[0].startswith(BILLING_HEADER):
        rest = texts[0].partition("\n")[2]
        texts[:1] = [rest] if rest else []
    return [ChatMessage(role="system", content=joined(texts))] if any(texts) else []
