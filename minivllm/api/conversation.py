"""Messages in OpenAI's form, into which every dialect turns its own, and their wire form."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter

from minivllm.api import checks
from minivllm.api.checks import Checked, Json, Text, by_type, invalid, json_text
from minivllm.api.images import MAX_IMAGES, ImagePart
from minivllm.api.tools import TOOL_LIST, Tool, ToolChoice, choose, describe
from minivllm.errors import RequestError
from minivllm.settings.values import ANY_CASE
from minivllm.wire.messages import ImageInput, parts

MESSAGE_LIST = Field(max_length=checks.MAX_MESSAGES, fail_fast=True)
PART_LIST = Field(max_length=checks.MAX_PARTS, fail_fast=True)
Role = Annotated[Literal["system", "developer", "user", "assistant", "tool"], ANY_CASE]
Piece = str | ImageInput  # of a message's content


def joined(texts: Iterable[str]) -> str:
    """Join the text parts of a message. Every dialect does it alike."""
    return "\n".join(texts)


class TextPart(Checked):
    type: Literal["text"]
    text: Text

    def piece(self) -> str:
        return self.text


class RefusalPart(Checked):
    type: Literal["refusal"]
    refusal: Text

    def piece(self) -> str:
        return self.refusal


Part = TextPart | RefusalPart | ImagePart
_PARTS: TypeAdapter[list[Part]] = TypeAdapter(
    Annotated[list[Annotated[Part, by_type(Part)]], PART_LIST]
)


def _content(given: Any) -> str | list[Piece]:
    if isinstance(given, list):
        return [part.piece() for part in _PARTS.validate_python(given)]
    if not isinstance(given, str):
        raise ValueError("Input should be a valid string, or a list of parts")
    return checks.encodable(given)


def _marked(pieces: list[Piece]) -> str:
    """Write each image as its mark. Only texts have a line break between them."""
    runs = groupby(pieces, lambda piece: isinstance(piece, str))
    return "".join(
        (joined if is_text else "".join)(p if isinstance(p, str) else p.mark for p in run)
        for is_text, run in runs
    )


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
        str | list[Piece], PlainValidator(_content, json_schema_input_type=str | list[Part])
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

    @classmethod
    def of(cls, role: str, pieces: Iterable[Piece], tool_call_id: str | None = None) -> Self:
        return cls.model_construct(role=role, content=list(pieces), tool_call_id=tool_call_id)

    def pieces(self) -> list[Piece]:
        return [self.content] if isinstance(self.content, str) else self.content

    def for_template(self) -> Json:
        """Return the message without its absent fields, since templates test for keys."""
        turn = {
            "role": "system" if self.role == "developer" else self.role,
            "content": _marked(self.pieces()) or self.refusal or "",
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
    chat.images = _images(messages)
    choose(chat, choice)
    return chat


def _images(messages: list[ChatMessage]) -> list[ImageInput]:
    found = [(m.role, p) for m in messages for p in m.pieces() if isinstance(p, ImageInput)]
    if roles := {role for role, _ in found} - {"user", "tool"}:
        raise invalid(
            "messages", f"only users and tools can give images, not the role {min(roles)}"
        )
    if len(found) > MAX_IMAGES:
        raise invalid("messages", f"there are {len(found)} images; the limit is {MAX_IMAGES}")
    return [image for _, image in found]
