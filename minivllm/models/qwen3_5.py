"""Qwen3.5 and Qwen3-Next: gated delta nets between gated attention, with an MLP or a mixture."""

from dataclasses import replace
from typing import Any, Self

from minivllm.kernels.cache_spec import RecurrentSpec
from minivllm.kernels.ops import ExpertsSpec
from minivllm.layers.delta_net import Fused, GatedDeltaNet
from minivllm.layers.gated_attention import GatedAttention
from minivllm.layers.mixer import Mixer
from minivllm.layers.mlp import MLP, FeedForward
from minivllm.layers.moe import MoE
from minivllm.layers.norm import RMSNorm
from minivllm.layers.shared_expert import GatedExpert, SharedExpertMoE
from minivllm.layers.weights import Weights
from minivllm.models.config import read_rope
from minivllm.models.gemma3 import GemmaRMSNorm
from minivllm.models.hybrid import check_heads, read_recurrent
from minivllm.models.llama import LlamaConfig


class Qwen35Config(LlamaConfig, kw_only=True):
    recurrent: list[bool]
    linear_conv_kernel_dim: int
    linear_num_value_heads: int
    linear_num_key_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    fused_projections: tuple[Fused, ...] = ()
    tiled_heads: bool = False  # as llama.cpp's converter leaves the value heads
    mrope_section: tuple[int, ...] = ()  # how many frequencies follow time, rows and columns

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        """Of a checkpoint that also sees images, read the text model."""
        text = hf.get_text_config()
        sees = hasattr(hf, "vision_config")  # for text, the rope's three axes are one
        config = super().from_transformers(
            text,
            recurrent=read_recurrent(text, "linear_attention", text.linear_conv_kernel_dim),
            rope=read_rope(text, part=text.rope_parameters.get("partial_rotary_factor", 1)),
            tie_word_embeddings=hf.tie_word_embeddings or text.tie_word_embeddings,
            mlp_bias=False,
            mrope_section=text.rope_parameters.get("mrope_section", (11, 11, 10)) if sees else (),
            **computed,
        )
        check_heads(config.linear_num_value_heads, config.linear_num_key_heads)
        return config

    def norm(self, weights: Weights, module: str) -> RMSNorm:
        return GemmaRMSNorm(weights, module, self.hidden_size, self.rms_norm_eps)

    def mixer(self, weights: Weights, layer: int) -> Mixer:
        if self.recurrent[layer]:
            return self._delta_net(weights["linear_attn"], layer)
        spec = replace(self.attention_spec(layer, self.rope), rope_axes=self._rope_axes())
        heads = {"self_attn.q_norm": spec.heads, "self_attn.k_norm": spec.kv_heads}
        qk_norm = GemmaRMSNorm(weights, heads, spec.head_size, self.rms_norm_eps)
        bias = self.attention_bias
        return GatedAttention(weights["self_attn"], self.hidden_size, spec, bias, qk_norm)

    def _rope_axes(self) -> tuple[int, ...]:
        """The axes take turns, and time gets what is left when another has had its share."""
        if not (shares := self.mrope_section):
            return ()
        return tuple(
            i % 3 if i // 3 < shares[i % 3] else 0 for i in range(len(self.rope.frequencies))
        )

    def _delta_net(self, weights: Weights, layer: int) -> Mixer:
        heads = self.linear_num_value_heads, self.linear_num_key_heads
        sizes = self.linear_key_head_dim, self.linear_value_head_dim
        return GatedDeltaNet(
            weights,
            self.hidden_size,
            RecurrentSpec(layer, "delta", *heads, *sizes, self.tiled_heads),
            self.linear_conv_kernel_dim,
            self.activation,
            self.rms_norm_eps,
            self.fused_projections,
        )


class Qwen35MoeConfig(Qwen35Config, kw_only=True):
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int
    norm_topk_prob: bool = True
    dense_layers: tuple[int, ...] = ()

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        shared = hf.get_text_config().shared_expert_intermediate_size
        own = {"intermediate_size": shared, "norm_topk_prob": True}
        return super().from_transformers(hf, **own | computed)

    def mlp(self, weights: Weights, layer: int) -> FeedForward:
        if layer in self.dense_layers:
            return super().mlp(weights, layer)
        mlp, size = weights["mlp"], self.hidden_size
        counts = self.num_experts, self.num_experts_per_tok
        spec = ExpertsSpec(*counts, self.activation, self.norm_topk_prob)
        inner = self.shared_expert_intermediate_size
        shared = MLP(mlp["shared_expert"], size, inner, self.activation)
        gated = GatedExpert(mlp["shared_expert_gate"], size, shared)
        return SharedExpertMoE(MoE(mlp, size, self.moe_intermediate_size, spec), gated)


class Qwen3NextConfig(Qwen35MoeConfig):
    """Its checkpoints fuse the delta net's projections, and may have layers with no experts."""

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        layers = range(hf.num_hidden_layers)
        dense = [i for i in layers if i in hf.mlp_only_layers or (i + 1) % hf.decoder_sparse_step]
        return super().from_transformers(
            hf,
            fused_projections=("ba", "qkvz"),
            dense_layers=dense,
            intermediate_size=hf.intermediate_size,
            norm_topk_prob=hf.norm_topk_prob,
        )
