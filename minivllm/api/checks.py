"""The limits on a request, and the base of the models that check one."""

from typing import Annotated, Any, Self, get_args

import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, PlainValidator, ValidationError

from minivllm.api.parsing import dump_json, slices
from minivllm.api.parsing import parse_json as parse_json
from minivllm.errors import RequestError

Json = dict[str, Any]

MAX_BODY_BYTES = 8 << 20
MAX_N = 128  # choices for each prompt
MAX_CHOICES = 2048  # for all of a request's prompts or inputs
MAX_MESSAGES = 8192
MAX_PARTS = 1024  # of one message's content
MAX_TOOLS = 512
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_BIASES = 4096
MAX_ALLOWED_IDS = 1 << 18
MAX_STOP_IDS = 1024
MAX_SCHEMA_CHARACTERS = 1 << 19  # a response format's schema, or all tools together
MAX_TOKENIZE = 1 << 21  # characters or ids
INT32_MAX = 2**31 - 1


def as_object(body: Any) -> Json:
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object", "invalid_json")
    return body


def encodable(text: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise ValueError("text must be valid Unicode, with no lone surrogate") from None
    return text


def json_text(value: Any) -> str:
    try:
        return encodable(dump_json(value))
    except (TypeError, RecursionError) as error:  # only Python callers can cause these
        raise ValueError(f"it must be plain JSON: {error}") from None


def _plain_json(value: Json) -> Json:
    if len(json_text(value)) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"as JSON it has more than {MAX_SCHEMA_CHARACTERS} characters")
    return value


def _whole(value: Any) -> Any:
    """Take 3.0 for 3, since some clients write every number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _are_ids(values: list[Any]) -> bool:
    return set(map(type, values)) == {int} and min(values) >= 0 and max(values) <= INT32_MAX


def token_ids(value: Any) -> list[int]:
    if not (isinstance(value, list) and all(map(_are_ids, slices(value)))):
        raise ValueError(f"token ids must be a list of integers from 0 to {INT32_MAX}")
    return value


# A field's bounds go before WHOLE, or they would be missing from the OpenAPI document.
WHOLE = BeforeValidator(_whole)
Text = Annotated[str, AfterValidator(encodable)]
JsonObject = Annotated[Json, AfterValidator(_plain_json)]


class Checked(pydantic.BaseModel):
    """The base of every body. Null stands for absent, and unknown fields are ignored."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields

    @classmethod
    def check(cls, fields: Json) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise request_error(error) from None


def by_type(union: Any, absent: str = "", other: type[Checked] | None = None) -> PlainValidator:
    """Check an object with the member of `union` that has its `type`, or else with `other`.

    pydantic's own tagged unions put the tag into an error's path, where the caller has no field.
    """
    members = get_args(union) or (union,)
    kinds = {tag: m for m in members for tag in get_args(m.model_fields["type"].annotation)}

    def check(given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        tag = given.get("type") or absent
        if kind := (kinds.get(tag, other) if isinstance(tag, str) else None):
            return kind.model_validate(given)
        raise ValueError(f"the type {tag!r:.50} is not supported; use {', '.join(kinds)}")

    return PlainValidator(check, json_schema_input_type=union)


def request_error(error: ValidationError) -> RequestError:
    first = error.errors(include_input=False)[0]
    param, *inner = first["loc"]
    path = f"{param}" + "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in inner)
    if first["type"] == "missing":
        return RequestError(f"{path} is required", "missing_parameter", str(param))
    why = first["msg"].removeprefix("Value error, ")
    if first["type"] == "model_type":
        why = "Input should be an object"
    return RequestError(f"{path[:200]}: {why}", "invalid_value", str(param))


def invalid(param: str, why: str) -> RequestError:
    return RequestError(f"{param}: {why}", "invalid_value", param)
