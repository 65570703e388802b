"""A row of a batch, and the request that it stands for."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from minivllm.api.checks import MAX_BODY_BYTES, Json, invalid, parse_json
from minivllm.api.endpoints import MODEL_ENDPOINTS
from minivllm.api.params import SamplingFields
from minivllm.api.pooling import EmbeddingBody
from minivllm.errors import RequestError
from minivllm.settings.values import usual_name
from minivllm.utils.logs import log
from minivllm.utils.text import decode_with_encoding, slip_in

PATH_BY_FIELD = {"prompt": "/generate", "messages": "/chat", "input": "/embeddings"}
# With one of these, `input` asks for a reply and not for an embedding.
REPLY_FIELDS = {*SamplingFields.model_fields} - {*EmbeddingBody.model_fields, "seed"}
REPLY_FIELDS |= {"max_output_tokens", "max_completion_tokens", "n_predict", "stop_sequences"}
REPLY_FIELDS |= {"instructions", "tools", "json_schema", "grammar", "reasoning_effort"}
# Only some routes have these, and the others would pass over them.
ROUTE_FIELDS = ("system", "instructions", "max_output_tokens", "dimensions", "encoding_format")
NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d*)?|\.\d+)(e[+-]?\d+)?")
WORDS = {"true": True, "false": False, "": None}


@dataclass(frozen=True)
class Row:
    line: int
    text: str  # JSON
    unit: str = "line"  # what `line` counts

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"

    def content(self) -> Json:
        text = self._decoded()
        try:
            content = parse_json(text, "the row")
        except RequestError as error:
            raise RequestError(f"{error}{slip_in(text)}", error.code, status=error.status) from None
        if not isinstance(content, dict | str):
            raise RequestError("the row must be a JSON object or string", "invalid_json")
        return {"prompt": content} if isinstance(content, str) else _usual_names(content)

    def _decoded(self) -> str:
        try:
            if len(data := self.text.encode(errors="surrogateescape")) > MAX_BODY_BYTES:
                message = f"the row is over {MAX_BODY_BYTES} bytes"
                raise RequestError(message, "body_too_large", status=413)
            text, encoding = decode_with_encoding(data)
        except UnicodeError:
            raise RequestError("the row is not UTF-8 or Windows-1252", "invalid_json") from None
        if encoding != "utf_8":
            log.warning("this row is not UTF-8", line=self.line, read_as=encoding)
        return text


def route(content: Json, defaults: Json) -> tuple[str, Json]:
    """Return a row's path and body. A row is a body, or one of OpenAI's batch lines around one."""
    body = content.get("body", content)
    if not isinstance(body, dict):
        raise invalid("body", "must be an object")
    body = _usual_names(body)
    path = _named_path(content) if "body" in content else _implied_path(body)
    body |= _unquoted(body, MODEL_ENDPOINTS[path].body_type)
    if body.get("stream"):
        raise invalid("stream", "a batch cannot stream")
    given = {name: value for name, value in body.items() if value is not None}
    if "stop_sequences" in given:
        defaults = {name: value for name, value in defaults.items() if name != "stop"}
    return path, defaults | given


def _usual_names(fields: Json) -> Json:
    """Take `Max Tokens` for `max_tokens`: as an unknown field it would be passed over."""
    return {usual_name("_".join(name.split())): value for name, value in fields.items()} | fields


def _named_path(content: Json) -> str:
    if str(content.get("method") or "POST").strip().upper() != "POST":
        raise invalid("method", "must be POST")
    if (path := str(content.get("url")).strip().lower().rstrip("/")) not in MODEL_ENDPOINTS:
        raise invalid("url", f"must be one of {', '.join(MODEL_ENDPOINTS)}")
    return path


def _implied_path(body: Json) -> str:
    names = [name for name in PATH_BY_FIELD if body.get(name) is not None]
    if len(names) != 1:
        message = "the row needs one of prompt, messages, input and body"
        raise RequestError(message, "missing_parameter")
    given = {name for name, value in body.items() if value not in (None, "")}
    path = PATH_BY_FIELD[names[0]]
    if names == ["input"] and (given & REPLY_FIELDS or _is_conversation(body["input"])):
        path = "/v1/responses"
    for name in ROUTE_FIELDS:
        if name in given and name not in MODEL_ENDPOINTS[path].body_type.model_fields:
            raise invalid(name, f"the row's other fields are for {path}, which has no such field")
    return path


def _is_conversation(items: Any) -> bool:
    return isinstance(items, list) and any(isinstance(item, dict) for item in items[:1])


def _unquoted(body: Json, body_type: Any) -> Json:
    """Return the values of fields that take no text, but got "6", "TRUE" or "" from an export."""
    texts = {
        name: value
        for name, value in body.items()
        if isinstance(value, str) and name not in PATH_BY_FIELD and _scalar(value) != value
    }
    try:
        if texts:
            body_type.model_validate(texts)
    except ValidationError as error:
        refused = {step for each in error.errors() for step in each["loc"][:1]}
        return {name: _scalar(text) for name, text in texts.items() if name in refused}
    return {}


def _scalar(text: str) -> Any:
    if NUMBER.fullmatch(word := text.strip().lower()):
        return int(word) if word.lstrip("+-").isdecimal() else float(word)
    return WORDS.get(word, text)
