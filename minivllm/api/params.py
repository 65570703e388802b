"""What a caller may ask of a generation. Request bodies and the Python API share these rules."""

import secrets
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PlainValidator

from minivllm.api import checks
from minivllm.api.checks import INT32_MAX, WHOLE, Checked, encodable, invalid
from minivllm.api.structured import ResponseFormat, StructuredOutputs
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


TokenId = Annotated[int, Field(ge=0, le=INT32_MAX)]
Penalty = Annotated[float, Field(ge=0.01, le=100)]
Salt = Annotated[str, Field(max_length=1024), AfterValidator(encodable)]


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
    repetition_penalty: Penalty | None = None
    repeat_last_n: Annotated[int, Field(ge=-1, le=INT32_MAX), WHOLE] | None = Field(
        None, description="How many of the last tokens `repetition_penalty` sees. -1 is all."
    )
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Biases | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), WHOLE] | None = None
    stop: Stops | None = None
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    allowed_token_ids: list[TokenId] | None = Field(
        None, min_length=1, max_length=checks.MAX_ALLOWED_IDS, fail_fast=True
    )
    stop_token_ids: list[TokenId] = Field([], max_length=checks.MAX_STOP_IDS, fail_fast=True)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = Field(None, description="Unset: unless a template runs.")
    cache_salt: Salt = Field("", description="Cache hits come only from requests with this salt.")

    def schemas(self) -> list[Schema]:
        """Return every constraint on the reply's text that the fields give."""
        given = (self.response_format, self.structured_outputs)
        return [schema for each in given if each for schema in each.schemas()]

    def to_request(
        self, request_id: str, prompts: list[Prompt], logprobs: int | None, echo: bool = False
    ) -> Request:
        if len(prompts) * self.n > checks.MAX_CHOICES:
            raise invalid("n", f"prompts times n must be at most {checks.MAX_CHOICES}")
        if len(schemas := self.schemas()) > 1:
            raise invalid(schemas[1].param, f"give it or {schemas[0].param}, not both")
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
            allowed_token_ids=self.allowed_token_ids,
            repeat_last_n=self.repeat_last_n,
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
            schema=schemas[0] if schemas else None,
            cache_salt=self.cache_salt,
            add_special_tokens=self.add_special_tokens,
            skip_special_tokens=self.skip_special_tokens,
            stop_token_ids=self.stop_token_ids,
            include_stop=self.include_stop_str_in_output,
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
