"""Messages as msgpack maps, with the class's name under the key "@"."""

from typing import Any

import msgpack

from minivllm.wire import messages as _  # noqa: F401  # it defines most of the classes
from minivllm.wire.parts import Message

TAG = "@"
CLASSES = {kind.__name__: kind for kind in Message.__subclasses__()}


def encode(message: Message) -> bytes:
    frame: bytes = msgpack.packb(message, default=_to_map)
    return frame


def decode(frame: bytes) -> Message:
    message: Message = msgpack.unpackb(frame, object_hook=_from_map)
    return message


def _to_map(value: object) -> dict[str, Any]:
    if not isinstance(value, Message):
        raise TypeError(f"a message cannot hold {value!r}")
    return {TAG: type(value).__name__, **vars(value)}


def _from_map(fields: dict[str, Any]) -> object:
    return CLASSES[fields.pop(TAG)](**fields) if TAG in fields else fields
