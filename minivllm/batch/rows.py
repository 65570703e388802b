"""The input file: its rows, and the request that each one stands for."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from minivllm.api.checks import MAX_BODY_BYTES, Json, invalid, parse_json
from minivllm.api.endpoints import MODEL_ENDPOINTS
from minivllm.errors import MinivllmError, RequestError

PATH_BY_FIELD = {"prompt": "/generate", "messages": "/chat", "input": "/embeddings"}


@dataclass(frozen=True)
class Row:
    line: int
    text: str

    def digest(self, options: Any) -> str:
        """Hash the row, with the options that also decide its result."""
        return hashlib.blake2b(json.dumps([self.text, options]).encode(), digest_size=8).hexdigest()

    def content(self) -> Json:
        try:
            size = len(self.text.encode())
        except UnicodeEncodeError:
            raise RequestError("the row is not UTF-8", "invalid_json") from None
        if size > MAX_BODY_BYTES:
            message = f"the row is over {MAX_BODY_BYTES} bytes"
            raise RequestError(message, "body_too_large", status=413)
        content = parse_json(self.text, "the row")
        if not isinstance(content, dict | str):
            raise RequestError("the row must be a JSON object or string", "invalid_json")
        return {"prompt": content} if isinstance(content, str) else content


def read_rows(path: Path) -> Iterator[Row]:
    if path.exists() and not path.is_file():
        raise MinivllmError(f"{path} must be a plain file, since it is read more than once")
    try:
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for line, text in enumerate(_bounded_lines(file), 1):
                if text := text.lstrip("\ufeff").strip():
                    yield Row(line, text)
    except (OSError, UnicodeError) as error:
        raise MinivllmError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _bounded_lines(file: TextIO) -> Iterator[str]:
    """Yield the lines, cutting an oversized one to just over the limit."""
    while text := file.readline(MAX_BODY_BYTES + 3):
        yield text
        while text and not text.endswith("\n"):
            text = file.readline(MAX_BODY_BYTES)


def route(content: Json, defaults: Json) -> tuple[str, Json]:
    """Return a row's path and body. A row is a body, or one of OpenAI's batch lines around one."""
    body = content.get("body", content)
    if not isinstance(body, dict):
        raise invalid("body", "must be an object")
    if "body" in content:
        if str(content.get("method") or "POST").upper() != "POST":
            raise invalid("method", "must be POST")
        if (path := str(content.get("url")).lower().rstrip("/")) not in MODEL_ENDPOINTS:
            raise invalid("url", f"must be one of {', '.join(MODEL_ENDPOINTS)}")
    else:
        paths = [path for name, path in PATH_BY_FIELD.items() if body.get(name) is not None]
        if len(paths) != 1:
            message = "the row needs one of prompt, messages, input and body"
            raise RequestError(message, "missing_parameter")
        path = paths[0]
    if body.get("stream"):
        raise invalid("stream", "a batch cannot stream")
    given = {name: value for name, value in body.items() if value is not None}
    if "stop_sequences" in given:
        defaults = {name: value for name, value in defaults.items() if name != "stop"}
    return path, defaults | given
