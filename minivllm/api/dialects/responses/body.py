"""The body that creates a response."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field

from minivllm.api import structured
from minivllm.api.bodies import ConversationBody, Effort, Truncation
from minivllm.api.checks import Checked, Json, JsonObject, Text, invalid
from minivllm.api.conversation import MESSAGE_LIST, ChatMessage
from minivllm.api.dialects.responses.items import InputItem, Item, turns
from minivllm.api.dialects.responses.tools import AnyTool, Choice, Offered, offered, tool_choice
from minivllm.api.params import Count, TopCount
from minivllm.api.tools import TOOL_LIST, HostedTool
from minivllm.wire import messages as m

REPEATED = {  # in the response
    *("instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p"),
    *("parallel_tool_calls", "reasoning", "truncation", "metadata", "store", "background"),
}


class TextFormat(Checked):
    model_config = ConfigDict(serialize_by_alias=True)

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Text | None = None
    content: JsonObject | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.type == "json_schema") != (self.content is not None):
            raise ValueError("the type json_schema goes with a schema, and no other does")
        return self


class TextConfig(Checked):
    format: TextFormat = TextFormat()


class Reasoning(Checked):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = Field(
        default=None, validation_alias=pydantic.AliasChoices("summary", "generate_summary")
    )


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


_Items = Annotated[list[InputItem], MESSAGE_LIST]


class ResponsesBody(ConversationBody):
    input: Annotated[_Items, BeforeValidator(_as_items, json_schema_input_type=str | _Items)] = []
    instructions: Text | None = None
    previous_response_id: Text | None = None
    tools: Annotated[list[AnyTool], TOOL_LIST] = []
    tool_choice: Choice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Count | None = None
    n: Literal[1] = 1
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    truncation: Truncation = "disabled"
    include: list[str] = Field([], max_length=64, fail_fast=True)
    top_logprobs: TopCount = 0
    metadata: dict[Text, Text] = Field({}, max_length=16, fail_fast=True)
    store: bool = True
    background: bool = False

    @cached_property
    def offered(self) -> list[Offered]:
        return list(offered(self.tools))

    def schemas(self) -> list[m.Schema]:
        if (given := self.text.format).type == "text":
            return super().schemas()
        schema = structured.ANY_OBJECT if given.content is None else given.content
        return [
            structured.json_schema(schema, bool(given.strict), "text.format"),
            *super().schemas(),
        ]

    def request(self, request_id: str, items: list[Item]) -> m.Request:
        """Make the request. `items` is the whole input, with what the body refers to."""
        if self.background and not self.store:
            raise invalid("background", "it needs store to be true")
        system = (
            [ChatMessage(role="system", content=self.instructions)] if self.instructions else []
        )
        functions = [tool.function for tool in self.offered]
        choice = tool_choice(self.tool_choice)
        chat = self.conversation(
            [*system, *turns(items)], functions, choice, effort=self.reasoning.effort
        )
        chat.parallel_calls = self.parallel_tool_calls
        chat.drop_oldest = self.truncation == "auto"
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        request = self.to_request(request_id, [chat], self.top_logprobs if scored else None)
        if self.max_output_tokens is not None:
            request.max_tokens = self.max_output_tokens
        return request

    def settings(self) -> Json:
        """Return the fields that the response repeats. Its tools are those that were used."""
        given = self.model_dump(
            include={"tools", "tool_choice", "text"}, exclude_none=True, serialize_as_any=True
        )
        pairs = zip(self.tools, given["tools"], strict=True)
        given["tools"] = [shown for tool, shown in pairs if not isinstance(tool, HostedTool)]
        return self.model_dump(include=REPEATED) | given
