"""Read and check request bodies."""

import json
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request

from minivllm.errors import RequestError
from minivllm.frontend.gateway import client_left
from minivllm.params import SamplingParams

MAX_BODY_BYTES = 8 << 20

# Features of other servers that we lack, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "logit_bias": ({},),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "max_completion_tokens": (),
    "stop_token_ids": ([],),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "priority": ("normal", 0),
}
KINDS = {str: "a string", bool: "true or false", dict: "an object"}


@dataclass(frozen=True)
class Body:
    model: str | None
    prompt: Any
    params: SamplingParams
    stream: bool | None
    include_usage: bool


async def read_body(request: Request) -> Body:
    """Null stands for absent, and fields that we do not know are passed over."""
    fields = {name: v for name, v in _parse(await _read(request)).items() if v is not None}
    for name, neutral in UNSUPPORTED.items():
        if fields.get(name, False) is not False and fields[name] not in neutral:
            raise RequestError(f"{name} is not supported", "unsupported_parameter", name)
    if "prompt" not in fields:
        raise RequestError("prompt is required", "missing_parameter", "prompt")
    options = _typed(fields, "stream_options", dict) or {}
    return Body(
        model=_typed(fields, "model", str),
        prompt=_single(fields["prompt"]),
        params=_params(fields),
        stream=_typed(fields, "stream", bool),
        include_usage=bool(_typed(options, "include_usage", bool)),
    )


async def _read(request: Request) -> bytearray:
    too_large = RequestError(
        f"the body is over {MAX_BODY_BYTES} bytes", "body_too_large", status=413
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise client_left() from None
    return body


def _parse(body: bytearray) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except RecursionError:
        raise RequestError("the body's JSON is nested too deeply", "invalid_json") from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}", "invalid_json") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object", "invalid_json")
    return fields


def _typed(fields: dict[str, Any], name: str, kind: type) -> Any:
    value = fields.get(name)
    if value is not None and not isinstance(value, kind):
        raise RequestError(f"{name}: must be {KINDS[kind]}", "invalid_value", name)
    return value


def _single(prompt: Any) -> Any:
    """Some clients wrap even one prompt in a list."""
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return prompt
    if len(prompt) > 1:
        message = "several prompts in one request are not supported"
        raise RequestError(message, "unsupported_parameter", "prompt")
    return prompt[0]


def _params(fields: dict[str, Any]) -> SamplingParams:
    chosen = {name: fields[name] for name in SamplingParams.model_fields if name in fields}
    if "stop_sequences" not in fields:
        return SamplingParams(**chosen)
    if "stop" in chosen:
        raise RequestError("give stop or stop_sequences, not both", "invalid_value", "stop")
    try:
        return SamplingParams(**chosen, stop=fields["stop_sequences"])
    except RequestError as error:
        if error.param != "stop":
            raise
        message = str(error).replace("stop", "stop_sequences", 1)
        raise RequestError(message, error.code, "stop_sequences") from None
