"""Anthropic's messages and their blocks, and the conversation that they stand for."""

from collections.abc import Iterator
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
    assistant_message,
    joined,
)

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


Readable = TextBlock | DocumentBlock | ToolReference
_Texts = Annotated[list[Annotated[Readable, by_type(Readable)]], PART_LIST]
Texts = Annotated[_Texts, BeforeValidator(_as_blocks, json_schema_input_type=str | _Texts)]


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
    content: Texts = []
    is_error: bool = False

    def message(self) -> ChatMessage:
        text = "Error: " * self.is_error + joined(block.text for block in self.content)
        return ChatMessage(role="tool", content=text, tool_call_id=self.tool_use_id)


AnyBlock = TextBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
_Content = Annotated[list[Annotated[AnyBlock, by_type(AnyBlock)]], PART_LIST]


class InputMessage(Checked):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Content, BeforeValidator(_as_blocks, json_schema_input_type=str | _Content)]

    def turns(self) -> Iterator[ChatMessage]:
        """Yield one turn for an assistant. Another role's tool results are turns of their own."""
        ours = self.role == "assistant"
        for block in self.content:
            if isinstance(block, ToolResultBlock if ours else ToolUseBlock | ThinkingBlock):
                raise invalid("messages", f"the role {self.role} cannot have a {block.type} block")
        if ours:
            yield self._assistant_turn()
            return
        for _, group in groupby(self.content, lambda block: block.type == "tool_result"):
            blocks = list(group)
            yield from (block.message() for block in blocks if isinstance(block, ToolResultBlock))
            if texts := _texts(blocks):
                yield ChatMessage(role=self.role, content=joined(texts))

    def _assistant_turn(self) -> ChatMessage:
        blocks = self.content
        thoughts = [
            b.thinking or unseal(b.signature) for b in blocks if isinstance(b, ThinkingBlock)
        ]
        calls = [PastCall.of(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUseBlock)]
        return assistant_message(thoughts, _texts(blocks), calls)


def _texts(blocks: list[AnyBlock]) -> list[str]:
    return [block.text for block in blocks if isinstance(block, TextBlock | DocumentBlock)]


def system_turns(system: list[Readable]) -> list[ChatMessage]:
    texts = [block.text for block in system]
    if texts and texts[0].startswith(BILLING_HEADER):
        rest = texts[0].partition("\n")[2]
        texts[:1] = [rest] if rest else []
    return [ChatMessage(role="system", content=joined(texts))] if any(texts) else []
