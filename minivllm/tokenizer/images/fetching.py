"""Fetch images from the hosts that the operator allows, within bounds on bytes and time."""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx2

from minivllm import __version__
from minivllm.errors import RequestError

MAX_BYTES = 32 << 20  # of all a request's files
MAX_SECONDS = 10  # for all of them
MAX_REDIRECTS = 5
HEADERS = {"User-Agent": f"minivllm/{__version__}", "Accept-Encoding": "identity"}


def fetch_all(urls: Collection[str], allowed: Collection[str]) -> dict[str, bytes]:
    if not urls:
        return {}
    fetcher = _Fetcher({host.lower() for host in allowed})
    for url in urls:
        fetcher.check(url)
    with ThreadPoolExecutor(1) as thread:  # the caller of an `LLM` may be inside an event loop
        return thread.submit(asyncio.run, fetcher.fetch_all(set(urls))).result()


@dataclass
class _Fetcher:
    allowed: set[str]
    received: int = 0

    def check(self, url: str | httpx2.URL) -> None:
        try:
            parsed = httpx2.URL(url)
            host = parsed.raw_host.decode().lower()
        except (httpx2.InvalidURL, ValueError) as error:
            raise _failed(f"an image's URL is not valid: {error}") from None
        if parsed.scheme not in ("http", "https") or not host:
            raise _failed("an image's URL must begin with data:, https:// or http://")
        if self.allowed.isdisjoint(("*", host)):
            cause = f"{host[:100]} is not in this server's allowed_media_domains"
            message = f"messages: an image cannot be fetched, as {cause}; send a data URL"
            raise RequestError(message, "image_url_not_allowed", "messages")

    async def fetch_all(self, urls: set[str]) -> dict[str, bytes]:
        try:
            async with (
                asyncio.timeout(MAX_SECONDS),
                httpx2.AsyncClient(headers=HEADERS, timeout=None) as client,
                asyncio.TaskGroup() as group,
            ):
                tasks = {url: group.create_task(self._fetch(client, url)) for url in urls}
        except TimeoutError:
            raise _failed(f"the images did not arrive within {MAX_SECONDS} s") from None
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return {url: task.result() for url, task in tasks.items()}

    async def _fetch(self, client: httpx2.AsyncClient, url: str) -> bytes:
        """Follow redirects here, since httpx would read their bodies without a bound."""
        request = client.build_request("GET", url)
        try:
            for _ in range(1 + MAX_REDIRECTS):
                response = await client.send(request, stream=True)
                if not response.next_request:
                    return await self._read(response)
                await response.aclose()
                request = response.next_request
                self.check(request.url)
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, OverflowError, ValueError) as error:
            cause = str(error)[:200] or type(error).__name__
            raise _failed(f"cannot fetch an image from {request.url.host}: {cause}") from None
        raise _failed(f"an image's URL has more than {MAX_REDIRECTS} redirects")

    async def _read(self, response: httpx2.Response) -> bytes:
        if response.status_code != 200:
            raise _failed(f"{response.url.host} answered {response.status_code} for an image")
        self._check_size(self.received + int(response.headers.get("content-length", 0)))
        data = bytearray()
        async for chunk in response.aiter_raw():
            self.received += len(chunk)
            self._check_size(self.received)
            data += chunk
        return bytes(data)

    def _check_size(self, size: int) -> None:
        if size > MAX_BYTES:
            message = f"messages: the images' URLs give over {MAX_BYTES} bytes in all"
            raise RequestError(message, "image_too_large", "messages")


def _failed(cause: str) -> RequestError:
    return RequestError(f"messages: {cause}", "invalid_image_url", "messages")
