"""The tools of a response. The model is shown each as a plain function."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator

from minivllm.api.checks import Checked, JsonObject, Text, by_type
from minivllm.api.tools import (
    TOOL_LIST,
    Allowed,
    AllowedTools,
    HostedTool,
    Mode,
    NamedTool,
    Tool,
    ToolChoice,
    ToolName,
)


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _paragraphs(*texts: str | None) -> str | None:
    given = [text for text in texts if text is not None]
    return "\n\n".join(filter(None, given)) if given else None


class FunctionTool(Checked):
    type: Literal["function"] = "function"
    name: ToolName
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool = False

    def as_function(self, name: str, preface: str | None) -> Tool:
        return Tool.of(name, _paragraphs(preface, self.description), self.parameters, self.strict)


class AnyText(Checked):
    type: Literal["text"]


class InputGrammar(Checked):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: Text


class CustomTool(Checked):
    """A tool that takes free text, which the model writes as the one argument `input`."""

    type: Literal["custom"]
    name: ToolName
    description: Text | None = None
    format: Annotated[AnyText | InputGrammar, by_type(AnyText | InputGrammar)] | None = None

    def as_function(self, name: str, preface: str | None) -> Tool:
        text = {"type": "string"}
        note = None
        if isinstance(self.format, InputGrammar) and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif isinstance(self.format, InputGrammar):
            note = f"The input must follow this Lark grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        description = _paragraphs(preface, self.description, note)
        closed = parameters | {"additionalProperties": False}
        return Tool.of(name, description, closed, strict="pattern" in text)


Callable = FunctionTool | CustomTool


class NamespaceTool(Checked):
    type: Literal["namespace"]
    name: ToolName
    description: Text = ""
    tools: Annotated[list[Annotated[Callable, by_type(Callable, "function")]], TOOL_LIST]


AnyTool = Annotated[
    Callable | NamespaceTool | HostedTool, by_type(Callable | NamespaceTool, "function", HostedTool)
]


class Offered(NamedTuple):
    """A tool that the model may call."""

    function: Tool
    given: Callable
    namespace: str | None


def offered(tools: list[AnyTool]) -> Iterator[Offered]:
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            for at, inner in enumerate(tool.tools):  # the first one introduces the namespace
                preface = None if at else tool.description or None
                function = inner.as_function(flat_name(tool.name, inner.name), preface)
                yield Offered(function, inner, tool.name)
        elif not isinstance(tool, HostedTool):
            yield Offered(tool.as_function(tool.name, None), tool, None)


class ChosenTool(Checked):
    type: Literal["function", "custom"]
    name: Text
    namespace: Text | None = None

    def named(self) -> NamedTool:
        return NamedTool.of(flat_name(self.namespace, self.name))


class ChosenTools(Checked):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[
        list[Annotated[ChosenTool | HostedTool, by_type(ChosenTool, other=HostedTool)]], TOOL_LIST
    ]


_chosen = by_type(ChosenTool | ChosenTools).func


def _choice(given: Any) -> Any:
    if isinstance(given, str) and given not in ("none", "auto", "required"):
        raise ValueError("must be none, auto, required or an object")
    return given if isinstance(given, str) else _chosen(given)  # type: ignore[call-arg]


Choice = Annotated[Mode | ChosenTool | ChosenTools, BeforeValidator(_choice)]


def tool_choice(choice: Choice) -> ToolChoice:
    if isinstance(choice, ChosenTools):
        named = [tool.named() for tool in choice.tools if isinstance(tool, ChosenTool)]
        return AllowedTools(allowed_tools=Allowed(mode=choice.mode, tools=named))
    return choice.named() if isinstance(choice, ChosenTool) else choice
