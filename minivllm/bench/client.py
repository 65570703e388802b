"""A streaming HTTP client that is light enough to share its cores with the server it measures."""

import asyncio
import functools
import json
import ssl
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

import httptools

from minivllm.api.checks import Json
from minivllm.errors import MinivllmError, RequestError, SettingsError

MAX_BYTES = 1 << 28  # of a reply that is not a stream, and of one event
PATIENCE = 600.0  # seconds for a whole reply


def split_url(base: str) -> SplitResult:
    """Without its /v1, if it has one."""
    try:
        parts = urlsplit(base)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise SettingsError(f"a URL must be like http://127.0.0.1:3000, not {base!r}") from None
    if parts.username:
        raise SettingsError("a URL must have no user or password; give a key with --api-key")
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/v1"))


class _Response:
    """What httptools tells of one."""

    def __init__(self) -> None:
        self.body, self.complete = b"", False
        self.parser = httptools.HttpResponseParser(self)

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.complete = True


class Client:
    """Each call has its own connection."""

    def __init__(self, base: str, key: str | None = None, patience: float = PATIENCE) -> None:
        self.base, self._url, self._patience = base, split_url(base), patience
        self._headers = f"Host: {self._url.netloc}\r\nContent-Type: application/json\r\n"
        self._headers += f"Authorization: Bearer {key}\r\n" if key else ""

    async def call(self, method: str, path: str, body: Json | None = None) -> Any:
        data = b""
        async for response in self._exchange(method, path, body):
            data = response.body
        return self._parse(data)

    async def events(self, path: str, body: Json) -> AsyncGenerator[Json]:
        async with aclosing(self._exchange("POST", path, body)) as exchange:
            async for response in exchange:
                *lines, response.body = response.body.split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and line[5:].strip() not in (b"", b"[DONE]"):
                        yield self._parse(line[5:])

    async def _exchange(
        self, method: str, path: str, body: Json | None
    ) -> AsyncGenerator[_Response]:
        """Yields whenever more of a 200's body has come."""
        response, url, writer = _Response(), self._url, None
        deadline = asyncio.get_running_loop().time() + self._patience
        try:
            port, tls = (443, _tls()) if url.scheme == "https" else (80, None)
            opening = asyncio.open_connection(url.hostname, url.port or port, ssl=tls)
            reader, writer = await asyncio.wait_for(opening, self._patience)
            writer.write(self._request(method, path, body))
            # One timer for the whole reply, since one for each read would double our own load.
            late = asyncio.get_running_loop().call_at(
                deadline, reader.set_exception, TimeoutError()
            )
            try:
                while not response.complete and (data := await reader.read(1 << 16)):
                    response.parser.feed_data(data)
                    if len(response.body) > MAX_BYTES:
                        raise ConnectionError(f"it sent over {MAX_BYTES >> 20} MB at once")
                    if response.parser.get_status_code() == 200:
                        yield response
            finally:
                late.cancel()
        except TimeoutError:
            raise MinivllmError(
                f"no whole reply from {self.base} in {self._patience:g} s"
            ) from None
        except (OSError, UnicodeError, httptools.HttpParserError) as error:
            raise MinivllmError(f"no good answer from {self.base}: {error}") from None
        finally:
            if writer:
                writer.close()
        if (status := response.parser.get_status_code()) != 200:
            raise _refusal(status, response.body)

    def _request(self, method: str, path: str, body: Json | None) -> bytes:
        data = b"" if body is None else json.dumps(body).encode()
        head = f"{method} {quote(self._url.path + path, '/%:')} HTTP/1.1\r\n{self._headers}"
        return f"{head}Connection: close\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data

    def _parse(self, data: bytes) -> Json:
        try:
            content = json.loads(data)
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise MinivllmError(f"{self.base} sent {data[:100]!r}, which is no JSON object")
        if content.get("error"):
            raise _refusal(200, data)
        return content


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _refusal(status: int, data: bytes) -> RequestError:
    try:
        error = json.loads(data)["error"]
        message, code = str(error["message"]), str(error.get("code"))
    except (ValueError, LookupError, TypeError, RecursionError):
        message, code = data.decode(errors="replace").strip(), ""
    what = {0: "the connection closed with no reply", 200: "in the stream"}.get(status, status)
    return RequestError(f"{what}: {message[:300]}".rstrip(": "), code, status=status)
