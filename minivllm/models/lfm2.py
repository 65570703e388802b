"""LFM2: gated short convolutions between attention with a QK norm."""

from typing import Any, Self

from minivllm.kernels.cache_spec import ConvSpec
from minivllm.layers.attention import Attention
from minivllm.layers.conv import ShortConv
from minivllm.layers.mixer import Mixer
from minivllm.layers.mlp import MLP
from minivllm.layers.norm import RMSNorm
from minivllm.layers.weights import Weights
from minivllm.models.hybrid import read_recurrent
from minivllm.models.llama import LlamaConfig

# By Llama's names for them.
NORMS = {
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "norm": "embedding_norm",
}


class Lfm2Config(LlamaConfig, kw_only=True):
    recurrent: list[bool]
    conv_taps: int
    conv_bias: bool = False

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        hf.hidden_act = "silu"  # its config names none
        return super().from_transformers(
            hf,
            rms_norm_eps=hf.norm_eps,
            intermediate_size=_inner_size(hf),
            recurrent=read_recurrent(hf, "conv", hf.conv_L_cache),
            conv_taps=hf.conv_L_cache,
        )

    def norm(self, weights: Weights, module: str) -> RMSNorm:
        return super().norm(weights, NORMS[module])

    def mixer(self, weights: Weights, layer: int) -> Mixer:
        if not self.recurrent[layer]:
            return super().mixer(weights, layer)
        spec = ConvSpec(layer, self.hidden_size, self.conv_taps)
        return ShortConv(weights["conv"], spec, self.conv_bias)

    def attention(self, weights: Weights, layer: int) -> Attention:
        spec = self.attention_spec(layer, self.rope)
        heads = {"q_layernorm": spec.heads, "k_layernorm": spec.kv_heads}
        qk_norm = RMSNorm(weights, heads, spec.head_size, self.rms_norm_eps)
        modules = ("q_proj", "k_proj", "v_proj", "out_proj")
        return Attention(weights, self.hidden_size, spec, False, False, qk_norm, modules)

    def mlp(self, weights: Weights, layer: int) -> MLP:
        sizes = self.hidden_size, self.intermediate_size
        return MLP(weights["feed_forward"], *sizes, self.activation, modules=("w1", "w3", "w2"))


def _inner_size(hf: Any) -> int:
    """The config may give the width of an MLP with no gate, from which the real one follows."""
    if not hf.block_auto_adjust_ff_dim:
        return int(hf.intermediate_size)
    size = 2 * hf.intermediate_size // 3
    if hf.block_ffn_dim_multiplier is not None:
        size = int(hf.block_ffn_dim_multiplier * size)
        size += -size % hf.block_multiple_of
    return int(size)
