"""Requests for a vector in place of text: embeddings, a reranker's scores, a classifier's."""

from typing import Literal

from msgspec import Struct

from minivllm.wire.messages.base import Message

Task = Literal["embed", "rerank", "classify"]
HeadActivation = Literal["identity", "tanh", "relu", "gelu", "silu", "sigmoid", "softmax"]


class HeadLayer(Struct, omit_defaults=True):
    """One step from a pooled vector towards the result."""

    kind: Literal["linear", "layer_norm", "normalize"]
    module: str = ""  # it has the tensor "weight", and perhaps "bias"
    outputs: int = 0
    bias: bool = False
    activation: HeadActivation = "identity"
    epsilon: float = 1e-5
    file: str = ""  # its own weights, as named in the model's folder; else it is in the model's
    tokens: list[int] = []  # a linear layer has only these rows of an LM head


class Classifier(Struct):
    """The head of a classifier or a reranker."""

    pooling: list[str]  # as `Manifest.pooling`
    layers: list[HeadLayer]
    labels: list[str]  # a reranker has one
    activation: HeadActivation  # turns logits into scores
    contrast: bool = False  # the layers give logits for "yes" and "no"; the result is their gap
    pair_template: str = ""  # Jinja, for messages of the roles "system", "query" and "document"


class PoolerConfig(Struct):
    """How a model's last hidden states become its result, besides `Manifest.pooling`."""

    bidirectional: bool = False  # so a prompt runs whole in one step, and is never a cache hit
    layers: list[HeadLayer] = []  # of an embedding
    normalize: bool = True
    classifier: Classifier | None = None
    prompts: dict[str, str] = {}  # texts to put before an input, by name
    default_prompt: str = ""  # the text itself
    include_prompt: bool = True  # whether a prompt's tokens are pooled too
    token_types: bool = False  # whether the second text of a pair has a type of its own
    default_length: int | None = None  # the `max_model_len` that the model's files give

    @property
    def files(self) -> list[str]:
        """Name the layers' own weight files. They end the manifest's, in this order."""
        layers = self.layers + (self.classifier.layers if self.classifier else [])
        return [layer.file for layer in layers if layer.file]


class Pair(Message, tag="Pair"):
    """A prompt for a reranker."""

    query: str
    document: str

    def __len__(self) -> int:
        return len(self.query) + len(self.document)


class PoolingOptions(Message, tag="PoolingOptions"):
    dimensions: int | None = None  # of the embedding; None keeps them all
    truncate: bool = False  # an input that is too long is cut, and not refused
    task: Task = "embed"
    truncate_to: int | None = None  # tokens; None is the model's limit
    truncate_left: bool = False
    document_tokens: int | None = None  # a pair's document is first cut to so many
    prompt_name: str | None = None
    instruction: str | None = None  # a prompt's text, in place of one of the model's
    activate: bool | None = None  # normalize an embedding, or make logits scores; None: by model


class PoolingTask(Struct, omit_defaults=True):
    """What the worker makes of a sequence that has `dimensions`."""

    scores: bool = False  # the classifier's result, in place of an embedding
    activate: bool = True
    first: int = 0  # the first position that is pooled; those before it may be cache hits
    second_text: int = 0  # the first position of token type 1, if there is one
