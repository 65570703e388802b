"""LoRA adapters."""

from minivllm.wire.messages.base import Message


class Adapter(Message, tag="Adapter"):
    """A PEFT folder."""

    name: str
    folder: str
    digest: str = ""  # of its files, once a worker has read them


class LoadAdapter(Message, tag="LoadAdapter"):
    adapter: Adapter


class UnloadAdapter(Message, tag="UnloadAdapter"):
    digest: str
