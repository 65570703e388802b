"""Find reasoning and tool calls in a reply, as its text streams."""

from minivllm.tokenizer.parsers.hermes import HermesParser
from minivllm.tokenizer.parsers.llama3 import Llama3Parser
from minivllm.tokenizer.parsers.tool_calls import ToolCallParser

# A model gets the first format that matches its chat template.
TOOL_PARSERS: dict[str, type[ToolCallParser]] = {
    "hermes": HermesParser,
    "llama3": Llama3Parser,
}
