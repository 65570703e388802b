"""Read a request's body within its share of the memory, and have it checked."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request

from minivllm.api.checks import MAX_BODY_BYTES
from minivllm.api.parsing import parse_body
from minivllm.frontend.gateway import client_left
from minivllm.frontend.intake import SMALL, Share, interrupt, too_large

FEW_OBJECTS = 64  # a small body with no more is checked in about a millisecond

Result = TypeVar("Result")


async def read_body(http: Request) -> bytearray:
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large()
    share: Share = http.scope["share"]
    body = bytearray()
    try:
        async with asyncio.timeout(None) as limit:
            while await _read_more(http, body):
                share.intake.uploads[share] = partial(interrupt, limit)
                share.resize(len(body))
    except TimeoutError:  # its room was needed
        raise share.intake.refusal() from None
    finally:
        share.intake.uploads.pop(share, None)
    share.resize(len(body))
    return body


async def _read_more(http: Request, body: bytearray) -> bool:
    """Return whether still more is to come."""
    message = await http.receive()
    if message["type"] == "http.disconnect":
        raise http.scope.pop("refusal", None) or client_left()
    body += message.get("body", b"")
    if len(body) > MAX_BODY_BYTES:
        raise too_large()
    return bool(message.get("more_body"))


async def check_body(
    http: Request, data: bytearray, check: Callable[[Any], Result], slow: bool = False
) -> Result:
    """Parse `data`, empty it, and pass its value to `check`. `slow` says that size is no guide."""

    def work() -> Result:
        fields = parse_body(data)
        data.clear()
        return check(fields)

    share: Share = http.scope["share"]
    quick = not slow and len(data) <= SMALL and data.count(b"{") <= FEW_OBJECTS
    return await share.intake.check(share, work, quick)
