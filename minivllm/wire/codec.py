"""Messages as msgpack maps, with the type's wire name under the key "@"."""

import functools
import operator

import msgpack
import msgspec

from minivllm.wire.messages import Admit, Detokenize, Message, Request, TokenizedRequest

TAG = "@"
WIRE_NAMES = {kind: str(kind.__struct_config__.tag) for kind in Message.__subclasses__()}
# These may hold millions of ids, for which msgspec writes the same bytes in an eighth of the time.
BULKY = (Request, Detokenize, Admit, TokenizedRequest)
_DECODER = msgspec.msgpack.Decoder(functools.reduce(operator.or_, WIRE_NAMES))


def encode(message: Message) -> bytes:
    if isinstance(message, BULKY):
        return msgspec.msgpack.encode(message)
    frame: bytes = msgpack.packb(msgspec.to_builtins(message, builtin_types=[bytes]))
    return frame


def decode(frame: bytes | memoryview) -> Message:
    """Raise ValueError if a field is missing or has the wrong type."""
    message: Message = _DECODER.decode(frame)
    return message


def check(message: Message) -> None:
    """Raise what sending or receiving `message` would, in less time than a round trip takes."""
    _DECODER.decode(msgspec.msgpack.encode(message))
