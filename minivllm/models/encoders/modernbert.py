"""ModernBERT: pre-norm blocks with rope and a gated MLP. Most layers see only nearby tokens."""

from typing import Any, Self

from minivllm.kernels.cache_spec import Rope
from minivllm.kernels.ops import ForwardBatch, Hidden, VectorWeight
from minivllm.layers.encoder_attention import EncoderAttention
from minivllm.layers.linear import Linear
from minivllm.layers.mlp import MLP
from minivllm.layers.norm import LayerNorm, RMSNorm, UnbiasedLayerNorm
from minivllm.layers.weights import Weights
from minivllm.models.config import FULL, SLIDING, Unsupported, read_rope, read_windows
from minivllm.models.encoders.base import Encoder, EncoderConfig
from minivllm.wire.messages.pooling import HeadLayer


class ModernBertConfig(EncoderConfig, kw_only=True):
    activation_key = "hidden_activation"
    tokens_module = "embeddings.tok_embeddings"
    reaches: list[int]  # for each layer, how far a token sees to either side; 0 is everywhere
    rope: Rope
    local_rope: Rope
    attention_bias: bool = False
    mlp_bias: bool = False
    norm_bias: bool = False

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        return super().from_transformers(
            hf,
            layer_norm_eps=hf.norm_eps,
            type_vocab_size=None,
            reaches=read_windows(hf),
            rope=read_rope(hf, FULL),
            local_rope=read_rope(hf, SLIDING),
        )

    def norm(self, weights: Weights, module: str) -> RMSNorm:
        kind = LayerNorm if self.norm_bias else UnbiasedLayerNorm
        return kind(weights, module, self.hidden_size, self.layer_norm_eps)

    def classifier(self, hf: Any) -> tuple[str, list[HeadLayer]]:
        if (activation := hf.classifier_activation) not in ("gelu", "silu", "tanh", "relu"):
            raise Unsupported(f"the classifier activation {activation!r}")
        return hf.classifier_pooling, [
            HeadLayer("linear", "head.dense", self.hidden_size, hf.classifier_bias, activation),
            HeadLayer("layer_norm", "head.norm", bias=self.norm_bias, epsilon=self.layer_norm_eps),
            HeadLayer("linear", "classifier", hf.num_labels, True),
        ]


class ModernBertLayer:
    def __init__(
        self, config: ModernBertConfig, weights: Weights, index: int, rope: VectorWeight
    ) -> None:
        size, inner = config.hidden_size, config.intermediate_size
        qkv = Linear(weights, ["attn.Wqkv"], size, [size] * 3, config.attention_bias)
        out = Linear(weights, ["attn.Wo"], size, [size], config.attention_bias)
        spec = config.encoder_spec(config.reaches[index])
        self.mixer = EncoderAttention(weights.ops, spec, qkv, out, rope)
        # The embedding's norm serves the first layer.
        self._mixer_norm = config.norm(weights, "attn_norm") if index else None
        self._mlp_norm = config.norm(weights, "mlp_norm")
        self._mlp = MLP(
            weights["mlp"], size, inner, config.activation, config.mlp_bias, ("Wi", "Wo"), True
        )

    def __call__(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        x = self.mixer(batch, self._mixer_norm(x) if self._mixer_norm else x, residual=x)
        return self._mlp(self._mlp_norm(x), residual=x)


class ModernBert(Encoder):
    def __init__(self, config: ModernBertConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        rope, local_rope = (
            weights.ops.load_vector(each.table(config.max_position_embeddings))
            for each in (config.rope, config.local_rope)
        )
        self.embedding_norm = config.norm(weights, "embeddings.norm")
        self.layers = [
            ModernBertLayer(config, weights[f"layers.{i}"], i, local_rope if reach else rope)
            for i, reach in enumerate(config.reaches)
        ]
        self.final_norm = config.norm(weights, "final_norm")
