"""Messages in OpenAI's form, into which every dialect turns its own, and their wire form."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from minivllm.api import checks
from minivllm.api.checks import Checked, Json, Text, invalid, json_text
from minivllm.api.tools import TOOL_LIST, Tool, ToolChoice, choose, describe
from minivllm.errors import RequestError
from minivllm.settings.values import ANY_CASE
from minivllm.wire.messages import parts

MESSAGE_LIST = Field(max_length=checks.MAX_MESSAGES, fail_fast=True)
PART_LIST = Field(max_length=checks.MAX_PARTS, fail_fast=True)
Role = Annotated[Literal["system", "developer", "user", "assistant", "tool"], ANY_CASE]


def joined(texts: Iterable[str]) -> str:
    """Join the text parts of a message. Every dialect does it alike."""
    return "\n".join(texts)


class TextPart(Checked):
    type: Literal["text"]
    text: Text


class RefusalPart(Checked):
    type: Literal["refusal"]
    refusal: Text


def _flattened(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if len(content) > checks.MAX_PARTS:
        raise ValueError(f"must have at most {checks.MAX_PARTS} parts")
    for part in content:
        if (kind := part.get("type") if isinstance(part, dict) else None) not in (
            "text",
            "refusal",
        ):
            raise ValueError(f"only text and refusal parts are supported, not {kind!r:.50}")
        if not isinstance(part.get(kind), str):
            raise ValueError(f"a part's {kind} must be a string")
    return joined(part[part["type"]] for part in content)


def _parsed(arguments: Any) -> Any:
    """Parse a call's arguments for the template. Bad JSON, as after a cut reply, stays text."""
    try:
        value = checks.parse_json(arguments or "{}") if isinstance(arguments, str) else arguments
        json_text(value)
    except (RequestError, ValueError):
        if not isinstance(arguments, str):
            raise
        return checks.encodable(arguments)
    return value


Arguments = Annotated[Any, BeforeValidator(_parsed, json_schema_input_type=str | Json)]


class CalledFunction(Checked):
    name: Text
    arguments: Arguments = {}


class PastCall(Checked):
    id: Text | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    @classmethod
    def of(cls, call_id: str, name: str, arguments: Any) -> Self:
        return cls(id=call_id, function=CalledFunction(name=name, arguments=arguments))


class ChatMessage(Checked):
    role: Role
    content: Annotated[
        Text, BeforeValidator(_flattened, json_schema_input_type=str | list[TextPart | RefusalPart])
    ] = ""
    name: Text | None = None
    tool_calls: Annotated[list[PastCall], TOOL_LIST] = []
    tool_call_id: Text | None = None
    reasoning_content: Text | None = None
    reasoning: Text | None = Field(
        default=None, description="Another name for `reasoning_content`."
    )
    refusal: Text | None = Field(
        default=None, description="Stands for `content`, if there is none."
    )
    function_call: None = Field(default=None, description="Not supported: use `tool_calls`.")

    def for_template(self) -> Json:
        """Return the message without its absent fields, since templates test for keys."""
        turn = {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content or self.refusal or "",
            "name": self.name,
            "tool_calls": [call.model_dump(exclude_none=True) for call in self.tool_calls] or None,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning or None,
        }
        return {key: value for key, value in turn.items() if value is not None}


def assistant_message(reasoning: list[str], texts: list[str], calls: list[PastCall]) -> ChatMessage:
    """Make one turn from the blocks or items in which a dialect gives it."""
    return ChatMessage.model_construct(
        role="assistant",
        content=joined(texts),
        tool_calls=calls,
        reasoning_content=joined(filter(None, reasoning)),
    )


def ends_with_a_prefill(messages: list[ChatMessage]) -> bool:
    return any(last.role == "assistant" and not last.tool_calls for last in messages[-1:])


def _with_content(message: ChatMessage) -> ChatMessage:
    if message.role != "assistant" and "content" not in message.model_fields_set:
        raise ValueError(f"a {message.role} message needs content")
    return message


Messages = Annotated[
    list[Annotated[ChatMessage, AfterValidator(_with_content)]], MESSAGE_LIST, Field(min_length=1)
]


def make_chat(
    messages: list[ChatMessage], tools: list[Tool], variables: Json, choice: ToolChoice = "auto"
) -> parts.Chat:
    if not 0 < len(messages) <= checks.MAX_MESSAGES:
        raise invalid("messages", f"the conversation must have 1 to {checks.MAX_MESSAGES} messages")
    if taken := variables.keys() & {"messages", "tools", "self"}:
        raise invalid("chat_template_kwargs", f"it must not set {min(taken)}")
    turns = json_text([message.for_template() for message in messages])
    chat = parts.Chat(turns, describe(tools), "auto", None, json_text(variables))
    choose(chat, choice)
    return chat
