"""Call a running server over HTTP."""

import contextlib
import http.client
import json
from collections.abc import Iterator
from typing import Any

from minivllm.api.checks import Json
from minivllm.bench.client import split_url
from minivllm.errors import MinivllmError, RequestError


class Remote:
    def __init__(self, base: str, key: str | None) -> None:
        self._base, self._headers = base, {"Authorization": f"Bearer {key}"} if key else {}
        self._parts = split_url(base)

    def call(self, method: str, path: str, body: Json | None = None) -> Any:
        with self._open(method, path, body) as response:
            return json.load(response)

    def events(self, path: str, body: Json) -> Iterator[Json]:
        with self._open("POST", path, body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: "):
                    yield (event := _unless_error(json.loads(line[6:])))
                    if event["finish_reason"]:
                        return
            raise ConnectionError("the reply was cut off")

    @contextlib.contextmanager
    def _open(
        self, method: str, path: str, body: Json | None
    ) -> Iterator[http.client.HTTPResponse]:
        parts, data = self._parts, None if body is None else json.dumps(body)
        secure = parts.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        try:
            with contextlib.closing(kind(parts.netloc)) as connection:
                connection.request(method, parts.path + path, data, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        _unless_error(json.load(response))
                    yield response
        except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or error
            raise MinivllmError(
                f"no good answer from {self._base} ({cause}); is `minivllm serve` running?"
            ) from None


def _unless_error(content: Json) -> Json:
    if "error" in content:
        raise RequestError(content["error"]["message"])
    return content
