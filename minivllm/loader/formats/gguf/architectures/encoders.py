"""The encoders. llama.cpp's "bert" is also RoBERTa, XLM-R and DistilBERT, under BERT's names."""

import math
from typing import ClassVar

from minivllm.loader.formats.gguf.architectures.base import (
    BIASES,
    NORM_BIASES,
    Architecture,
    Fields,
)
from minivllm.loader.formats.gguf.checkpoint import Positive
from minivllm.loader.formats.gguf.rope import DEFAULT_THETA, plain_frequencies
from minivllm.loader.formats.gguf.rows import Rows
from minivllm.wire.messages.pooling import HeadActivation, HeadLayer

TYPES = "token_types.weight"
POST_NORMS = r"(token_types|(token_embd|attn_output|layer_output)_norm)\.weight"
HEAD = r"cls(\.output|\.norm)?\.(weight|bias)"
ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "silu": "silu", "swish": "silu"}


class Encoder(Architecture):
    bidirectional = True

    def config(self) -> Fields:
        return super().config() | {
            "tie_word_embeddings": False,
            "layer_norm_eps": self.get(".attention.layer_norm_epsilon", Positive),
            "type_vocab_size": self._type_count(),
        }

    def head(self) -> list[HeadLayer]:
        """Return a classifier's layers, or none."""
        tensors = self.checkpoint.tensors
        if tensors.keys().isdisjoint(("cls.weight", "cls.output.weight")):
            return []
        if "cls.weight" not in tensors:  # llama.cpp runs these, with other scores than the model's
            raise self.checkpoint.unsupported("a classifier whose pooler the converter left out")
        activation = self.get(".classifier.activation", HeadActivation, self._head_activation())
        layers = [self._linear("cls", activation), self._linear("cls.output", "identity")]
        if "cls.norm.weight" in tensors:
            epsilon = self.get(".attention.layer_norm_epsilon", Positive)
            layers.insert(1, HeadLayer("layer_norm", "cls.norm", bias=True, epsilon=epsilon))
        return layers

    def stored(self, name: str) -> Rows:
        """Older converters made a vector of a matrix with one row."""
        tensor = self.checkpoint.tensor(name)
        if name in (TYPES, "cls.output.weight") and len(tensor.shape) == 1:
            tensor = tensor._replace(shape=(1, *tensor.shape))
        return Rows.read(tensor)

    def _head_activation(self) -> HeadActivation:
        """Return the classifier's, for a file that does not name it."""
        return "gelu"

    def _linear(self, module: str, activation: HeadActivation) -> HeadLayer:
        outputs = math.prod(self.checkpoint.tensor(f"{module}.weight").shape[:-1])
        return HeadLayer("linear", module, outputs, True, activation)

    def _type_count(self) -> int:
        types = self.checkpoint.tensors.get(TYPES)
        return math.prod(types.shape[:-1]) if types else 0


class Bert(Encoder):
    model_type = "bert"
    tensors = (BIASES, NORM_BIASES, POST_NORMS, HEAD, r"position_embd\.weight")

    def config(self) -> Fields:
        positions = self.checkpoint.tensor("position_embd.weight").shape[0]
        return super().config() | {"activation": "gelu", "max_position_embeddings": positions}

    def _head_activation(self) -> HeadActivation:
        """Only its lack of token types shows a file to be DistilBERT's."""
        return "tanh" if self._type_count() else "relu"


class NomicBert(Encoder):
    model_type = "nomic_bert"
    tensors = (NORM_BIASES, POST_NORMS, r"ffn_gate\.weight")

    def config(self) -> Fields:
        return super().config() | {"activation": "silu", "rope": self.rope()}


class ModernBert(Encoder):
    model_type = "modernbert"
    tensors: ClassVar[tuple[str, ...]] = (HEAD, r"(token_embd|ffn)_norm\.weight")
    head_pooling = "mean"

    def config(self) -> Fields:
        if (activation := self.get(".hidden_activation", str, "gelu")) not in ACTIVATIONS:
            raise self.checkpoint.unsupported(f"the activation {activation!r}")
        reach = self.get(".attention.sliding_window", int, 0) // 2
        period = self.get(".attention.sliding_window_pattern", int, 3)
        theta = self.get(".rope.freq_base_swa", Positive, DEFAULT_THETA)
        return super().config() | {
            "activation": ACTIVATIONS[activation],
            "reaches": [0 if period and i % period == 0 else reach for i in range(self.layers)],
            "rope": self.rope(),
            "local_rope": (plain_frequencies(theta, self.rope_size()).tolist(), 1.0),
        }
