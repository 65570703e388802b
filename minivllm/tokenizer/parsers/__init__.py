"""Find reasoning and tool calls in a reply, as its text streams."""

from minivllm.tokenizer.parsers.base import ReplyParser
from minivllm.tokenizer.parsers.harmony import HarmonyParser
from minivllm.tokenizer.parsers.tool_calls import ToolCallParser
from minivllm.wire.messages import Calling, Markup


def make_parser(markup: Markup, calling: Calling | None) -> ReplyParser | None:
    """Return the parser for what follows a reply's reasoning, or None if that is all content."""
    if markup.harmony:
        return HarmonyParser(calling)
    return ToolCallParser(markup, calling) if calling or markup.openers or markup.closers else None
