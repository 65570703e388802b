"""Requests for a vector in place of text: embeddings, a reranker's scores, a classifier's."""

from msgspec import Struct

from minivllm.wire.messages.base import Message


class PoolerConfig(Struct):
    """How a model's last hidden states become its result, besides `Manifest.pooling`."""

    bidirectional: bool = False  # so a prompt runs whole in one step, and is never a cache hit


class Pair(Message, tag="Pair"):
    """A prompt for a reranker."""

    query: str
    document: str

    def __len__(self) -> int:
        return len(self.query) + len(self.document)


class PoolingOptions(Message, tag="PoolingOptions"):
    dimensions: int | None = None  # of the embedding; None keeps them all
    truncate: bool = False  # an input that is too long is cut, and not refused


class PoolingTask(Struct, omit_defaults=True):
    """What the worker makes of a sequence that has `dimensions`."""
