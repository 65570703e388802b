"""Granite 4: Mamba-2 between attention, which may lack rope, and an MLP beside any experts."""

import math
from typing import Any, Self

from minivllm.kernels.cache_spec import RecurrentSpec
from minivllm.kernels.ops import ExpertsSpec
from minivllm.layers.attention import Attention
from minivllm.layers.mamba import Mamba2
from minivllm.layers.mixer import Mixer
from minivllm.layers.mlp import MLP, FeedForward
from minivllm.layers.moe import MoE
from minivllm.layers.shared_expert import SharedExpertMoE
from minivllm.layers.weights import Weights
from minivllm.models.config import Unsupported
from minivllm.models.granite import GraniteConfig
from minivllm.models.hybrid import check_heads, read_recurrent


class GraniteHybridConfig(GraniteConfig, kw_only=True):
    recurrent: list[bool]
    shared_intermediate_size: int
    mamba_n_heads: int
    mamba_n_groups: int
    mamba_d_state: int
    mamba_d_head: int
    mamba_d_conv: int
    mamba_conv_bias: bool = False
    mamba_proj_bias: bool = False
    uses_rope: bool
    num_local_experts: int = 0
    num_experts_per_tok: int = 0

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        if hf.time_step_limit not in (None, (0, math.inf)):
            raise Unsupported("a time_step_limit")
        config = super().from_transformers(
            hf,
            recurrent=read_recurrent(hf, "linear_attention", hf.mamba_d_conv),
            uses_rope=hf.position_embedding_type == "rope",
            num_local_experts=hf.num_local_experts or None,
            num_experts_per_tok=hf.num_experts_per_tok or None,
        )
        check_heads(config.mamba_n_heads, config.mamba_n_groups)
        return config

    def mixer(self, weights: Weights, layer: int) -> Mixer:
        if not self.recurrent[layer]:
            return super().mixer(weights, layer)
        heads = self.mamba_n_heads, self.mamba_n_groups
        return Mamba2(
            weights["mamba"],
            self.hidden_size,
            RecurrentSpec(layer, "ssm", *heads, self.mamba_d_state, self.mamba_d_head),
            self.mamba_d_conv,
            self.activation,
            self.rms_norm_eps,
            conv_bias=self.mamba_conv_bias,
            bias=self.mamba_proj_bias,
        )

    def attention(self, weights: Weights, layer: int) -> Attention:
        rope = self.rope if self.uses_rope else None
        spec = self.attention_spec(layer, rope, scale=self.attention_multiplier)
        return Attention(weights, self.hidden_size, spec, self.attention_bias, self.attention_bias)

    def mlp(self, weights: Weights, layer: int) -> FeedForward:
        sizes = self.hidden_size, self.shared_intermediate_size
        modules = ("input_linear", "output_linear")
        shared = MLP(weights["shared_mlp"], *sizes, self.activation, modules=modules, fused=True)
        if not self.num_local_experts:
            return shared
        spec = ExpertsSpec(self.num_local_experts, self.num_experts_per_tok, self.activation)
        sizes = self.hidden_size, self.intermediate_size
        routed = MoE(weights["block_sparse_moe"], *sizes, spec, router="router.layer")
        return SharedExpertMoE(routed, shared)
