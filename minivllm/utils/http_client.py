"""Call a running server's JSON and streaming routes, with httpx."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

import httpx2

from minivllm.errors import MinivllmError, RequestError, SettingsError
from minivllm.utils.tls import client_context

MAX_BYTES = 1 << 28  # of a reply that is not a stream, and of one event


class Client:
    """An HTTP client that opens a connection for each call, and never uses a proxy."""

    def __init__(
        self,
        base: str,
        key: str | None = None,
        timeout: float | None = None,
        own_cert: Path | None = None,
    ) -> None:
        self._tls = client_context(own_cert)
        self.base = base
        self.url = _split_url(base)
        self._timeout = timeout  # seconds for a whole reply
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {key}"} if key else {}

    async def call(self, method: str, path: str, body: Any = None) -> Any:
        async with self._open(method, path, body) as response:
            return await self._read(response)

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any]:
        """Yield the events of a streamed reply in minivllm's native dialect."""
        finished = False
        async with self._open("POST", path, body | {"stream": True}) as response:
            if response.status_code != 200:
                await self._read(response)
            async for each in httpx2.EventSource(response, MAX_BYTES):
                yield (event := self._parse(200, each.data.encode()))
                finished = finished or event["finish_reason"]
            if not finished:
                raise ConnectionError("the reply was cut off")

    @contextlib.asynccontextmanager
    async def _open(self, method: str, path: str, body: Any) -> AsyncIterator[httpx2.Response]:
        url = f"{self.url.scheme}://{self.url.netloc}{self.url.path}{path}"
        content = None if body is None else json.dumps(body)
        async with (
            self._guarded(),
            httpx2.AsyncClient(verify=self._tls, timeout=None, trust_env=False) as http,
            http.stream(method, url, content=content, headers=self._headers) as response,
        ):
            yield response

    @contextlib.asynccontextmanager
    async def _guarded(self) -> AsyncIterator[None]:
        """Enforce the timeout, and report a failed connection or a malformed reply."""
        try:
            async with asyncio.timeout(self._timeout) as timer:
                yield
        except (OSError, ValueError, KeyError, TypeError, httpx2.HTTPError) as error:
            late = timer.expired() and f"no whole reply from {self.base} in {self._timeout:g} s"
            raise MinivllmError(late or self._no_answer(_root_cause(error))) from None

    def _no_answer(self, error: BaseException) -> str:
        code = isinstance(error, ConnectionError) and error.errno
        cause = os.strerror(code) if code else getattr(error, "strerror", None) or error
        return f"no good answer from {self.base} ({cause}); is `minivllm serve` running?"

    async def _read(self, response: httpx2.Response) -> Any:
        data = bytearray()
        async for chunk in response.aiter_bytes():
            data += chunk
            check_size(data)
        return self._parse(response.status_code, bytes(data))

    def _parse(self, status: int, data: bytes) -> Any:
        """Return the JSON of a reply or an event, or raise the error that it reports."""
        content = json.loads(data)
        if status != 200 or "error" in content:
            raise RequestError(content["error"]["message"], content["error"]["code"], None, status)
        return content


def check_size(data: bytes | bytearray) -> None:
    if len(data) > MAX_BYTES:
        raise ConnectionError(f"it sent over {MAX_BYTES >> 20} MB at once")


def with_status(status: int, message: object) -> str:
    """Prefix an error's message with its HTTP status, which is 0 if no reply came."""
    what = {0: "the connection closed with no reply", 200: "in the stream"}.get(status, status)
    return f"{what}: {str(message)[:300]}".rstrip(": ")


def _root_cause(error: BaseException) -> BaseException:
    """Find the socket's own error, which httpx wraps in vaguer ones."""
    inner = error.exceptions[-1] if isinstance(error, ExceptionGroup) else None
    inner = inner or error.__cause__ or error.__context__
    return root if inner and isinstance(root := _root_cause(inner), OSError) else error


def _split_url(base: str) -> SplitResult:
    """Check a server's URL, and drop a trailing /v1."""
    try:
        parts = urlsplit(base)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
        httpx2.URL(base)
    except (ValueError, httpx2.InvalidURL):
        raise SettingsError(f"a URL must be like http://127.0.0.1:3000, not {base!r}") from None
    if parts.username:
        raise SettingsError("a URL must have no user or password; give a key with --api-key")
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/v1"))
