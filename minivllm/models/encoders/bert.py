"""BERT: learned positions, post-norm blocks, a plain MLP, and biases throughout."""

from typing import Any, ClassVar, NamedTuple, Self

from minivllm.kernels.ops import VectorWeight
from minivllm.layers.encoder_attention import EncoderAttention
from minivllm.layers.linear import Linear, embedding
from minivllm.layers.mlp import MLP
from minivllm.layers.norm import LayerNorm
from minivllm.layers.weights import Weights
from minivllm.models.config import Unsupported
from minivllm.models.encoders.base import Encoder, EncoderConfig, PostNormLayer
from minivllm.wire.messages.pooling import HeadLayer


class Modules(NamedTuple):
    """A family's names for the parts of a layer."""

    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    mixer_norm: str = "attention.output.LayerNorm"
    mlp: tuple[str, ...] = ("intermediate.dense", "output.dense")
    mlp_norm: str = "output.LayerNorm"


class BertConfig(EncoderConfig, kw_only=True):
    modules: ClassVar[Modules] = Modules()
    first_position: int = 0  # the row of the table that the first token gets

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        if (kind := getattr(hf, "position_embedding_type", "absolute")) != "absolute":
            raise Unsupported(f"the position embedding {kind!r}")
        return super().from_transformers(hf, **computed)

    def distance_bias(self, weights: Weights) -> VectorWeight | None:
        return None


class RobertaConfig(BertConfig):
    """RoBERTa and XLM-R. Positions count on from the padding token's id."""

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        first = computed.pop("first_position", None) or hf.pad_token_id + 1
        length = hf.max_position_embeddings - first
        return super().from_transformers(
            hf, first_position=first, max_position_embeddings=length, **computed
        )

    def classifier(self, hf: Any) -> tuple[str, list[HeadLayer]]:
        return "cls", [
            HeadLayer("linear", "classifier.dense", self.hidden_size, True, "tanh"),
            HeadLayer("linear", "classifier.out_proj", hf.num_labels, True),
        ]


class DistilBertConfig(BertConfig):
    """BERT under other names, with no token types."""

    activation_key = "activation"
    modules = Modules(
        "layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention.out_lin",
        "sa_layer_norm",
        ("ffn.lin1", "ffn.lin2"),
        "output_layer_norm",
    )

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        return super().from_transformers(
            hf, intermediate_size=hf.hidden_dim, layer_norm_eps=1e-12, type_vocab_size=None
        )

    def classifier(self, hf: Any) -> tuple[str, list[HeadLayer]]:
        return "cls", [
            HeadLayer("linear", "pre_classifier", self.hidden_size, True, "relu"),
            HeadLayer("linear", "classifier", hf.num_labels, True),
        ]


class Bert(Encoder):
    def __init__(self, config: BertConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        size, first = config.hidden_size, config.first_position
        rows = first + config.max_position_embeddings
        self.positions = embedding(
            weights, "embeddings.position_embeddings", rows, size, first_row=first
        )
        self.embedding_norm = LayerNorm(
            weights, "embeddings.LayerNorm", size, config.layer_norm_eps
        )
        bias = config.distance_bias(weights)
        self.layers = [
            _layer(config, weights[f"{config.modules.layer}.{index}"], bias)
            for index in range(config.num_hidden_layers)
        ]


def _layer(config: BertConfig, weights: Weights, bias: VectorWeight | None) -> PostNormLayer:
    names, size = config.modules, config.hidden_size
    qkv = Linear(weights, names.qkv, size, [size] * 3, bias=True)
    out = Linear(weights, [names.out], size, [size], bias=True)
    return PostNormLayer(
        EncoderAttention(weights.ops, config.encoder_spec(), qkv, out, distance_bias=bias),
        LayerNorm(weights, names.mixer_norm, size, config.layer_norm_eps),
        MLP(weights, size, config.intermediate_size, config.activation, True, names.mlp),
        LayerNorm(weights, names.mlp_norm, size, config.layer_norm_eps),
    )
