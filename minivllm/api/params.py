"""What a caller may ask of a generation. Request bodies and the Python API share these rules."""

import secrets
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PlainValidator

from minivllm.api import checks
from minivllm.api.checks import INT32_MAX, WHOLE, Checked, JsonObject, encodable, invalid
from minivllm.settings.table import ANY_CASE
from minivllm.wire.messages import MAX_TOP_LOGPROBS, Prompt, Request, SamplingOptions, Schema


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else list(value) if isinstance(value, tuple) else value


def _biases(given: Any) -> dict[int, float]:
    if not isinstance(given, dict) or len(given) > checks.MAX_BIASES:
        raise ValueError(f"must be an object of at most {checks.MAX_BIASES} token ids")
    for token, bias in given.items():
        if not (str(token).isdecimal() and len(str(token)) < 10):
            raise ValueError("each key must be a token id")
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise ValueError("each bias must be a number from -100 to 100")
    return {int(token): float(bias) for token, bias in given.items()}


def _one_prompt(prompt: Any) -> str | list[int]:
    if not isinstance(prompt, str | list):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    if not prompt:
        raise ValueError("must not be empty")
    return encodable(prompt) if isinstance(prompt, str) else checks.token_ids(prompt)


def _prompts(given: Any) -> list[str | list[int]]:
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    if several and len(given) > checks.MAX_CHOICES:
        raise ValueError(f"must have at most {checks.MAX_CHOICES} items")
    return list(map(_one_prompt, given if several else [given]))


Count = Annotated[int, Field(ge=0, le=INT32_MAX), WHOLE]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), WHOLE]
Stop = Annotated[
    str, Field(min_length=1, max_length=checks.MAX_STOP_LENGTH), AfterValidator(encodable)
]
_StopList = Annotated[list[Stop], Field(max_length=checks.MAX_STOPS, fail_fast=True)]
Stops = Annotated[_StopList, BeforeValidator(_listed, json_schema_input_type=Stop | _StopList)]
Biases = Annotated[
    dict[int, float], PlainValidator(_biases, json_schema_input_type=dict[str, float])
]
Prompts = Annotated[
    list[str | list[int]],
    PlainValidator(_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
]


class JsonSchemaFormat(Checked):
    content: JsonObject = Field(alias="schema")
    strict: bool = True


class ResponseFormat(Checked):
    model_config = ConfigDict(serialize_by_alias=True)

    type: Annotated[Literal["text", "json_object", "json_schema"], ANY_CASE]
    json_schema: JsonSchemaFormat | None = None

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            why = "the type json_schema goes with a json_schema object, and no other does"
            raise ValueError(why)
        return self

    def to_schema(self) -> Schema | None:
        if given := self.json_schema:
            return Schema(checks.json_text(given.content), given.strict)
        return Schema('{"type": "object"}', True) if self.type == "json_object" else None


class SamplingFields(Checked):
    """The fields of every generation.

    If unset, `temperature` to `repetition_penalty` take the model's values, or else have no effect.
    """

    max_tokens: Count | None = Field(
        None, description="Unset: the route's default, or all that fit."
    )
    n: Annotated[int, Field(ge=1, le=checks.MAX_N), WHOLE] = 1
    temperature: float | None = Field(None, ge=0, le=100, description="0 is greedy.")
    top_k: Annotated[int, Field(ge=-1, le=INT32_MAX), WHOLE] | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Biases | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), WHOLE] | None = None
    stop: Stops | None = None
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None

    def to_request(
        self, request_id: str, prompts: list[Prompt], logprobs: int | None, echo: bool = False
    ) -> Request:
        if len(prompts) * self.n > checks.MAX_CHOICES:
            raise invalid("n", f"prompts times n must be at most {checks.MAX_CHOICES}")
        sampling = SamplingOptions(
            seed=secrets.randbits(53) if self.seed is None else self.seed,  # 53 bits survive JSON
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=list(self.logit_bias.items()) if self.logit_bias else None,
            logprobs=logprobs,
        )
        return Request(
            request_id,
            prompts,
            sampling,
            n=self.n,
            max_tokens=self.max_tokens,
            stop=self.stop or [],
            ignore_eos=self.ignore_eos,
            echo=echo,
            schema=self.response_format.to_schema() if self.response_format else None,
        )


class SamplingParams(SamplingFields):
    """How to generate, for the Python API. The fields are those of a completion request."""

    model_config = ConfigDict(extra="forbid")

    logprobs: TopCount | None = None
    echo: bool = False

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except pydantic.ValidationError as error:
            raise checks.request_error(error) from None
