"""Stream on raw sockets: httpx takes two to three times the CPU for each event."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import closing
from typing import Any
from urllib.parse import quote

import httptools

from minivllm.api.checks import Json
from minivllm.errors import MinivllmError, RequestError
from minivllm.utils.http_client import Client, check_size, with_status


class _Response:
    """An HTTP response as it arrives. httptools calls the `on_` methods."""

    def __init__(self) -> None:
        self.body = b""
        self.complete = False
        self.parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            raise ConnectionError(error) from None
        check_size(self.body)

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.complete = True


class BenchClient(Client):
    """A client for any server with OpenAI's API, light enough to share that server's cores."""

    async def events(self, path: str, body: Json) -> AsyncGenerator[Any]:
        response = _Response()
        port, tls = (443, self._tls) if self.url.scheme == "https" else (80, None)
        async with self._guarded():
            address = (self.url.hostname, self.url.port or port)
            reader, writer = await asyncio.open_connection(*address, ssl=tls)
            with closing(writer):
                writer.write(self._request(path, json.dumps(body).encode()))
                while not response.complete and (data := await reader.read(1 << 16)):
                    response.feed(data)
                    if response.parser.get_status_code() != 200:
                        continue
                    *lines, response.body = response.body.split(b"\n")
                    for line in lines:
                        if line.startswith(b"data:") and line[5:].strip() not in (b"", b"[DONE]"):
                            yield self._parse(200, line[5:])
        if (status := response.parser.get_status_code()) != 200:
            self._parse(status, response.body)

    def _request(self, path: str, data: bytes) -> bytes:
        headers = {"Host": self.url.netloc, "Connection": "close", "Content-Length": len(data)}
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | self._headers).items())
        return f"POST {quote(self.url.path + path, '/%:')} HTTP/1.1\r\n{lines}\r\n".encode() + data

    def _no_answer(self, error: BaseException) -> str:
        return f"no good answer from {self.base}: {error}"

    def _parse(self, status: int, data: bytes) -> Any:
        try:
            content = json.loads(data)
        except (ValueError, RecursionError):
            content = None
        if status == 200 and not isinstance(content, dict):
            raise MinivllmError(f"{self.base} sent {data[:100]!r}, which is no JSON object")
        if status == 200 and not content.get("error"):
            return content
        try:
            message = content["error"]["message"]
        except (LookupError, TypeError):
            message = data.decode(errors="replace").strip()
        raise RequestError(with_status(status, message), status=status)
