"""The bodies of Anthropic's requests."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from minivllm.api import structured
from minivllm.api.bodies import ConversationBody, Effort
from minivllm.api.checks import Checked, JsonObject, Text, by_type
from minivllm.api.conversation import MESSAGE_LIST, ends_with_a_prefill
from minivllm.api.dialects.anthropic.content import InputMessage, Texts, system_turns
from minivllm.api.params import Count
from minivllm.api.tools import TOOL_LIST, HostedTool, NamedTool, Tool, ToolChoice, ToolName
from minivllm.wire import messages as m


class ClientTool(Checked):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: Text | None = None
    input_schema: JsonObject | None = None
    strict: bool = False


class ToolUse(Checked):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Text | None = None
    disable_parallel_tool_use: bool = False

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError("the type tool needs a name")
        return self

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return NamedTool.of(self.name or "")
        return "required" if self.type == "any" else self.type


class Thinking(Checked):
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: Count | None = None
    display: str = Field(
        default="summarized", description="With `omitted`, only signatures have the text."
    )


class OutputFormat(Checked):
    type: Literal["json_schema"]
    content: JsonObject = Field(alias="schema")


class OutputConfig(Checked):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(ConversationBody):
    messages: Annotated[list[InputMessage], MESSAGE_LIST, Field(min_length=1)]
    system: Texts = []
    tools: Annotated[
        list[Annotated[ClientTool | HostedTool, by_type(ClientTool, "custom", HostedTool)]],
        TOOL_LIST,
    ] = []
    tool_choice: ToolUse = ToolUse()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()

    def chat(self) -> m.Chat:
        turns = [turn for message in self.messages for turn in message.turns()]
        tools = [
            Tool.of(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in self.tools
            if isinstance(tool, ClientTool)
        ]
        chat = self.conversation(
            system_turns(self.system) + turns,
            tools,
            self.tool_choice.choice(),
            continued=ends_with_a_prefill(turns),
            effort=self.output_config.effort,
            thinking={"enabled": True, "disabled": False}.get(self.thinking.type),
        )
        chat.parallel_calls = not self.tool_choice.disable_parallel_tool_use
        if self.thinking.budget_tokens is not None:
            chat.thinking_budget = self.thinking.budget_tokens
        return chat


class MessagesBody(CountBody):
    max_tokens: Count
    n: Literal[1] = 1
    output_format: OutputFormat | None = Field(
        default=None, description="As `output_config.format`."
    )

    def schemas(self) -> list[m.Schema]:
        given = {
            "output_config.format": self.output_config.format,
            "output_format": self.output_format,
        }
        own = [structured.json_schema(f.content, True, param) for param, f in given.items() if f]
        return own + super().schemas()

    def message(self, request_id: str) -> m.Request:
        return self.to_request(request_id, [self.chat()], None)
