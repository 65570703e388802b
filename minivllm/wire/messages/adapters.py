"""LoRA adapters."""

from minivllm.wire.messages.base import Message


class Adapter(Message, frozen=True, tag="Adapter"):
    """A PEFT folder that fits its base model."""

    name: str
    folder: str
    digest: str  # of its files
