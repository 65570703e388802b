"""What a caller may ask of one generation. HTTP bodies and the Python API share these rules."""

import secrets
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from minivllm.errors import RequestError
from minivllm.wire.messages import Request

MAX_STOPS, MAX_STOP_LENGTH = 64, 256
INT32_MAX = 2**31 - 1


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else list(value) if isinstance(value, tuple) else value


def _whole(value: Any) -> Any:
    """Some clients write every number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("text must be valid Unicode, with no lone surrogate") from None
    return text


Integer = Annotated[int, BeforeValidator(_whole)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH), AfterValidator(_encodable)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)]


class SamplingParams(BaseModel):
    """`temperature`, `top_k` and `top_p` default to the model's values, else to 1, 0 and 1."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    max_tokens: Integer | None = Field(default=None, ge=1, le=INT32_MAX)  # None: all that fit
    temperature: float | None = Field(default=None, ge=0, le=100)  # 0: greedy
    top_k: Integer | None = Field(default=None, ge=-1, le=INT32_MAX)  # 0 or -1: no limit
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: Integer | None = Field(default=None, ge=-(2**63), lt=2**64)  # None: a random one
    stop: Stops | None = None  # one string will do
    ignore_eos: bool = False

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            why = first["msg"].removeprefix("Value error, ")
            raise RequestError(f"{name}: {why}", "invalid_value", name) from None


def make_request(
    request_id: str, prompt: Any, params: SamplingParams, default_max_tokens: int | None = None
) -> Request:
    return Request(
        id=request_id,
        prompt=_checked_prompt(prompt),
        max_tokens=params.max_tokens,
        default_max_tokens=default_max_tokens,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        seed=secrets.randbits(53) if params.seed is None else params.seed,  # 53 bits survive JSON
        stop=params.stop or [],
        ignore_eos=params.ignore_eos,
    )


def _checked_prompt(prompt: Any) -> str | list[int]:
    try:
        if not isinstance(prompt, str | list):
            raise ValueError("must be a string or a list of token ids")
        if not prompt:
            raise ValueError("must not be empty")
        if isinstance(prompt, str):
            return _encodable(prompt)
        if set(map(type, prompt)) != {int} or min(prompt) < 0 or max(prompt) > INT32_MAX:
            raise ValueError(f"token ids must be integers from 0 to {INT32_MAX}")
        return list(prompt)
    except ValueError as error:
        raise RequestError(f"prompt: {error}", "invalid_value", "prompt") from None
