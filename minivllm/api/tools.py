"""Tools in OpenAI's form, into which every dialect turns its own."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from minivllm.api import checks
from minivllm.api.checks import Checked, JsonObject, Text, invalid, json_text
from minivllm.wire.messages import parts


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("must have only printable characters")
    return name


ToolName = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_printable)]
TOOL_LIST = Field(max_length=checks.MAX_TOOLS, fail_fast=True)


class Function(Checked):
    name: ToolName
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool = False

    def schema_of_arguments(self) -> parts.Schema:
        """Arguments are always an object, so another `type` is passed over unless strict."""
        schema = self.parameters or {"properties": {}}
        if (kind := schema.get("type", "object")) != "object":
            if self.strict and not (isinstance(kind, list) and "object" in kind):
                raise invalid(
                    "tools", f"{self.name} is strict, so it needs the schema of an object"
                )
            schema = schema | {"type": "object"}
        return parts.Schema(json_text(schema), self.strict, param="tools")


class Tool(Checked):
    type: Literal["function"] = "function"
    function: Function

    @classmethod
    def of(cls, name: str, description: str | None, parameters: Any, strict: bool) -> Self:
        """Make a tool from values that a dialect has checked already."""
        fields = {"name": name, "description": description, "parameters": parameters}
        return cls.model_construct(function=Function.model_construct(None, strict=strict, **fields))

    def to_wire(self) -> parts.Tool:
        # Defaults are left out, since APIs differ in which of them their clients write.
        shown = {"type": "function", "function": self.function.model_dump(exclude_defaults=True)}
        return parts.Tool(self.function.name, json_text(shown), self.function.schema_of_arguments())


Tools = Annotated[list[Tool], TOOL_LIST]


class HostedTool(Checked):
    """A tool that its provider would define or run, such as web search. It is left out."""

    type: Text


class Named(Checked):
    name: Text


class NamedTool(Checked):
    type: Literal["function"] = "function"
    function: Named

    @classmethod
    def of(cls, name: str) -> Self:
        return cls(function=Named(name=name))


class Allowed(Checked):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], TOOL_LIST]


class AllowedTools(Checked):
    type: Literal["allowed_tools"] = "allowed_tools"
    allowed_tools: Allowed


def _tool_choice(given: Any) -> Any:
    """Check `tool_choice` by hand, since a union would complain once for each of its members."""
    if isinstance(given, str) and given.lower() in ("none", "auto", "required"):
        return given.lower()
    if isinstance(given, dict) and given.get("type") == "allowed_tools":
        return AllowedTools.model_validate(given)
    try:
        return NamedTool.model_validate(given)
    except pydantic.ValidationError:
        named = '{"type": "function", "function": {"name": ...}}'
        raise ValueError(f"must be none, auto, required, allowed_tools or {named}") from None


Mode = Literal["none", "auto", "required"]
ToolChoice = Annotated[Mode | NamedTool | AllowedTools, BeforeValidator(_tool_choice)]


def describe(tools: list[Tool]) -> list[parts.Tool]:
    if len(tools) > checks.MAX_TOOLS:
        raise invalid("tools", f"there may be at most {checks.MAX_TOOLS}")
    described = [tool.to_wire() for tool in tools]
    if sum(len(tool.definition) for tool in described) > (limit := checks.MAX_SCHEMA_CHARACTERS):
        raise invalid("tools", f"as JSON they have more than {limit} characters")
    if len({tool.name for tool in described}) < len(described):
        raise invalid("tools", "two have the same name")
    return described


def choose(chat: parts.Chat, choice: ToolChoice) -> None:
    """Set which of a chat's tools may be called, or must be."""
    names = [tool.name for tool in chat.tools]
    wanted = names
    if isinstance(choice, NamedTool):
        chat.tool_choice = "required"
        chat.only_tool = choice.function.name
        wanted = [chat.only_tool]
    elif isinstance(choice, AllowedTools):
        wanted = [tool.function.name for tool in choice.allowed_tools.tools]
        mode = choice.allowed_tools.mode
        chat.tool_choice = "none" if mode == "auto" and not wanted else mode
        chat.allowed_tools = wanted or None
    else:
        chat.tool_choice = choice
    if not set(wanted) <= set(names) or (chat.tool_choice == "required" and not wanted):
        raise invalid("tool_choice", "it asks for a tool that tools does not have")
