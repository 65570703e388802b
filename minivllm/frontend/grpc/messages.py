"""Receive and parse a call's message within the limits of an HTTP body."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from minivllm.api.checks import MAX_BODY_BYTES
from minivllm.api.parsing import SLICE, Tally, current_tally
from minivllm.errors import RequestError
from minivllm.frontend import limits
from minivllm.frontend.intake import Share, interrupt

PROMPT_ARRIVAL = 1.0  # seconds; a message that takes longer counts as one of the largest size
VARINT, LENGTH_DELIMITED = 0, 2  # protobuf's wire types
FIXED_WIDTHS = {1: 8, 5: 4}
_CONTINUATIONS = bytes(range(0x80, 0x100))  # the bytes of a varint before its last


async def receive(context: Any, share: Share) -> bytes:
    """gRPC shows neither the size nor the progress of a message until all of it is there."""

    def charge() -> None:
        share.intake.uploads[share] = partial(interrupt, limit)
        try:
            share.resize(MAX_BODY_BYTES)
        except RequestError:
            interrupt(limit)
            share.close()

    late = asyncio.get_running_loop().call_later(PROMPT_ARRIVAL, charge)
    try:
        async with asyncio.timeout(limits.MESSAGE_TIMEOUT) as limit:
            data = await context.read()
    except TimeoutError:
        if not limit.when():
            raise share.intake.refusal() from None
        raise limits.timed_out("the message", limits.MESSAGE_TIMEOUT) from None
    finally:
        late.cancel()
        share.close()
    if data is grpc.aio.EOF:
        raise RequestError("the call has no message")
    share.resize(len(data))
    return bytes(data)


def parse(kind: Any, data: bytes) -> Any:
    """Count the fields first: protobuf would build millions of messages, and keep the GIL."""
    with contextlib.suppress(DecodeError, IndexError):
        if len(data) > SLICE:
            _count(kind.DESCRIPTOR, data, 0, len(data), current_tally())
        return kind.FromString(data)
    raise RequestError(f"the message is not a valid {kind.DESCRIPTOR.name}")


def _count(message: Any, data: bytes, start: int, end: int, tally: Tally) -> None:
    for number, wire_type, at, until in _fields(data, start, end):
        field = message.fields_by_number.get(number)
        if field and field.is_packed:
            ids = len(data[at:until].translate(None, _CONTINUATIONS))
            tally.ids += ids
            tally.commas += ids
        if not (field and field.is_packed) or wire_type == LENGTH_DELIMITED:
            tally.commas += 1
        tally.check(tally.ids)
        if field and field.message_type and wire_type == LENGTH_DELIMITED:
            _count(field.message_type, data, at, until, tally)


def _fields(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's number and wire type, and where its value starts and ends."""
    while at < end:
        tag, start = _varint(data, at)
        if (wire_type := tag & 7) in FIXED_WIDTHS:
            at = start + FIXED_WIDTHS[wire_type]
        elif wire_type == VARINT:
            _, at = _varint(data, start)
        elif wire_type == LENGTH_DELIMITED:
            length, start = _varint(data, start)
            at = start + length
        else:  # a group, which proto3 does not have
            raise DecodeError
        if at > end:
            raise DecodeError
        yield tag >> 3, wire_type, start, at


def _varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= ((byte := data[start + place]) & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise DecodeError
