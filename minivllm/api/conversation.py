"""Messages and tools in OpenAI's form, and their form for a chat template."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from minivllm.api import checks
from minivllm.api.checks import Checked, Json, JsonObject, Text, invalid, json_text
from minivllm.errors import RequestError
from minivllm.settings.table import ANY_CASE
from minivllm.wire.messages import parts


class TextPart(Checked):
    type: Literal["text"]
    text: Text


def _flattened(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if len(content) > checks.MAX_PARTS:
        raise ValueError(f"must have at most {checks.MAX_PARTS} parts")
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text"):
            kind = part.get("type") if isinstance(part, dict) else None
            raise ValueError(f"only parts of the type 'text' are supported, not {kind!r:.50}")
        if not isinstance(part.get("text"), str):
            raise ValueError("a part's text must be a string")
    return "\n".join(part["text"] for part in content)


def _parsed(arguments: Any) -> Any:
    """Parse a call's arguments for the template. Bad JSON, as after a cut reply, stays text."""
    if isinstance(arguments, str):
        try:
            arguments = checks.parse_json(arguments or "{}")
        except RequestError:
            return checks.encodable(arguments)
    json_text(arguments)
    return arguments


class CalledFunction(Checked):
    name: Text
    arguments: Annotated[Any, BeforeValidator(_parsed, json_schema_input_type=str | Json)] = {}


class PastCall(Checked):
    id: Text | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Checked):
    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], ANY_CASE]
    content: Annotated[
        Text, BeforeValidator(_flattened, json_schema_input_type=str | list[TextPart])
    ] = ""
    name: Text | None = None
    tool_calls: Annotated[list[PastCall], Field(max_length=checks.MAX_TOOLS, fail_fast=True)] = []
    tool_call_id: Text | None = None
    reasoning_content: Text | None = None

    def for_template(self) -> Json:
        """Return the message without its absent fields, since templates test for keys."""
        empty = None if self.tool_calls else {"tool_calls"}
        turn = self.model_dump(exclude_none=True, exclude=empty)
        return turn | {"role": "system"} if self.role == "developer" else turn


def _with_content(message: ChatMessage) -> ChatMessage:
    if message.role != "assistant" and "content" not in message.model_fields_set:
        raise ValueError(f"a {message.role} message needs content")
    return message


def _of_an_object(schema: Json) -> Json:
    if schema.get("type", "object") != "object":
        raise ValueError("must be the schema of an object")
    return schema


class Function(Checked):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
    description: Text | None = None
    parameters: Annotated[JsonObject, AfterValidator(_of_an_object)] | None = None
    strict: bool | None = None


class Tool(Checked):
    type: Literal["function"] = "function"
    function: Function

    def to_wire(self) -> parts.Tool:
        parameters = json_text(self.function.parameters or {"properties": {}})
        schema = parts.Schema(parameters, bool(self.function.strict))
        return parts.Tool(self.function.name, json_text(self.model_dump(exclude_none=True)), schema)


class Named(Checked):
    name: Text


class NamedTool(Checked):
    type: Literal["function"] = "function"
    function: Named


def _tool_choice(given: Any) -> Any:
    """Check `tool_choice` by hand, since a union would complain once for each of its members."""
    if isinstance(given, str) and given.lower() in ("none", "auto", "required"):
        return given.lower()
    try:
        return NamedTool.check(given)
    except (RequestError, ValueError):
        named = '{"type": "function", "function": {"name": ...}}'
        raise ValueError(f"must be none, auto, required, or {named}") from None


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedTool, BeforeValidator(_tool_choice)
]
Messages = Annotated[
    list[Annotated[ChatMessage, AfterValidator(_with_content)]],
    Field(min_length=1, max_length=checks.MAX_MESSAGES, fail_fast=True),
]
Tools = Annotated[list[Tool], Field(max_length=checks.MAX_TOOLS, fail_fast=True)]


def make_chat(
    messages: list[ChatMessage], tools: list[Tool], variables: Json, choice: ToolChoice = "auto"
) -> parts.Chat:
    described = [tool.to_wire() for tool in tools]
    names = [tool.name for tool in described]
    if sum(len(tool.definition) for tool in described) > (limit := checks.MAX_SCHEMA_CHARACTERS):
        raise invalid("tools", f"as JSON they have more than {limit} characters")
    if len(set(names)) < len(names):
        raise invalid("tools", "two have the same name")
    if taken := variables.keys() & {"messages", "tools", "self"}:
        raise invalid("chat_template_kwargs", f"it must not set {min(taken)}")
    only = choice.function.name if isinstance(choice, NamedTool) else None
    if (only is not None and only not in names) or (choice == "required" and not tools):
        raise invalid("tool_choice", "it asks for a tool that tools does not have")
    turns = json_text([message.for_template() for message in messages])
    mode = "required" if isinstance(choice, NamedTool) else choice
    return parts.Chat(turns, described, mode, only, json_text(variables))
