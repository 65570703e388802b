"""Gemma 4: Gemma 3's blocks, with shared KV, per-layer inputs, and experts beside the MLP."""

import functools
from typing import Any, Self

from minivllm.kernels.cache_spec import AttentionSpec, Rope
from minivllm.kernels.ops import ExpertsSpec, ForwardBatch, Hidden
from minivllm.layers.attention import Attention
from minivllm.layers.mlp import MLP
from minivllm.layers.moe import MoE
from minivllm.layers.norm import RMSNorm
from minivllm.layers.per_layer_inputs import PerLayerEmbedding, PerLayerInput
from minivllm.layers.weights import Weights
from minivllm.models.causal_lm import CausalLM
from minivllm.models.config import FULL, ModelConfig, Unsupported, read_rope, read_windows


class Gemma4Config(ModelConfig, kw_only=True):
    activation_key = "hidden_activation"
    rms_norm_eps: float
    layer_types: list[str]
    windows: list[int]
    ropes: dict[str, Rope]  # by layer type
    global_head_dim: int  # these two are for layers with full attention
    num_global_key_value_heads: int
    attention_bias: bool = False
    attention_k_eq_v: bool = False  # in those layers, the keys' projection gives the values too
    num_kv_shared_layers: int = 0  # the last ones, which read the KV of an earlier layer
    use_double_wide_mlp: bool = False  # in those layers
    hidden_size_per_layer_input: int = 0
    num_experts: int = 0
    top_k_experts: int = 0
    moe_intermediate_size: int = 0
    final_logit_softcapping: float = 0

    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        """Of a checkpoint that also sees and hears, read the text model."""
        text = hf.get_text_config()
        if text.use_bidirectional_attention == "all":
            raise Unsupported("attention in both directions")
        if others := set(text.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}:
            raise Unsupported(f"layers that differ in {min(others)}")
        if text.hidden_size_per_layer_input and text.vocab_size_per_layer_input != text.vocab_size:
            raise Unsupported("per-layer inputs for another vocabulary")
        if text.kv_sharing_modes[0] == "reuse":
            raise Unsupported("no keys and values of its own")
        kinds = {kind: text.per_layer_config[kind] for kind in sorted(set(text.layer_types))}
        return super().from_transformers(
            kinds[max(kinds)],  # sliding, if any layer is
            windows=read_windows(text),
            ropes={kind: read_rope(each, kind) for kind, each in kinds.items()},
            global_head_dim=kinds[FULL].head_dim,
            num_global_key_value_heads=kinds[FULL].num_key_value_heads,
            num_kv_shared_layers=text.num_kv_shared_layers or None,
            hidden_size_per_layer_input=text.hidden_size_per_layer_input or None,
            num_experts=text.num_experts if text.enable_moe_block else None,
            tie_word_embeddings=hf.tie_word_embeddings,
        )

    def layer_spec(self, layer: int) -> AttentionSpec:
        kind = self.layer_types[layer]
        owners = min(layer + 1, self.num_hidden_layers - self.num_kv_shared_layers)
        owner = max(index for index in range(owners) if self.layer_types[index] == kind)
        kv_heads = self.num_global_key_value_heads if kind == FULL else self.num_key_value_heads
        size = self.global_head_dim if kind == FULL else self.head_dim
        shape = self.num_attention_heads, kv_heads, size
        window, rope = self.windows[layer], self.ropes[kind]
        return AttentionSpec(owner, *shape, 1.0, window, rope=rope, shared=owner != layer)

    def attention(self, weights: Weights, layer: int) -> Attention:
        spec = self.layer_spec(layer)
        heads = {"q_norm": spec.heads}
        modules: tuple[str, ...] = ("q_proj", "o_proj")
        if not spec.shared:
            heads |= {"k_norm": spec.kv_heads, RMSNorm.UNWEIGHTED: spec.kv_heads}
            alike = self.attention_k_eq_v and self.layer_types[layer] == FULL
            modules = ("q_proj", "k_proj", "k_proj" if alike else "v_proj", "o_proj")
        norm = RMSNorm(weights, heads, spec.head_size, self.rms_norm_eps)
        bias = self.attention_bias
        return Attention(weights, self.hidden_size, spec, bias, bias, norm, modules)


class Gemma4Mixture:
    """Experts that read the MLP's input. Their result and the MLP's are normalized, then added."""

    def __init__(self, config: Gemma4Config, weights: Weights) -> None:
        size = config.hidden_size
        norm = functools.partial(RMSNorm, weights, size=size, eps=config.rms_norm_eps)
        spec = ExpertsSpec(config.num_experts, config.top_k_experts, config.activation)
        scales = weights.source.tensor(f"{weights.prefix}router.per_expert_scale", spec.count)
        inner = config.moe_intermediate_size
        self.experts = MoE(weights, size, inner, spec, router="router.proj", scales=scales)
        self.router_norm = norm("router", tensor="scale", factor=size**-0.5)
        self.pre_norm = norm("pre_feedforward_layernorm_2")
        self.post_norm = norm("post_feedforward_layernorm_2")
        self.post_mlp_norm = norm("post_feedforward_layernorm_1")

    def __call__(self, x: Hidden, from_mlp: Hidden) -> Hidden:
        mixed = self.experts(self.pre_norm(x), route_by=self.router_norm(x))
        return self.post_norm(mixed, residual=self.post_mlp_norm(from_mlp))


class Gemma4Layer:
    def __init__(self, config: Gemma4Config, weights: Weights, index: int) -> None:
        size, eps = config.hidden_size, config.rms_norm_eps
        norm = functools.partial(RMSNorm, weights, size=size, eps=eps)
        self.pre_attention_norm = norm("input_layernorm")
        self.mixer = config.attention(weights["self_attn"], index)
        self.post_attention_norm = norm("post_attention_layernorm")
        self.pre_mlp_norm = norm("pre_feedforward_layernorm")
        width = 2 if config.use_double_wide_mlp and self.mixer.spec.shared else 1
        self.mlp = MLP(weights["mlp"], size, width * config.intermediate_size, config.activation)
        self.mixture = Gemma4Mixture(config, weights) if config.num_experts else None
        self.post_mlp_norm = norm("post_feedforward_layernorm")
        own = config.hidden_size_per_layer_input
        self.add_input = PerLayerInput(weights, size, own, eps, config.activation) if own else None
        self._columns = index * own, own
        self._scalar = float(weights.source.tensor(f"{weights.prefix}layer_scalar", 1))
        self._ops = weights.ops

    def __call__(self, batch: ForwardBatch, x: Hidden, inputs: Hidden | None = None) -> Hidden:
        attended = self.mixer(batch, self.pre_attention_norm(x))
        x = self.post_attention_norm(attended, residual=self.mixer.output_rows(batch, x))
        y = self.mlp(self.pre_mlp_norm(x))
        x = self.post_mlp_norm(self.mixture(x, y) if self.mixture else y, residual=x)
        if self.add_input and inputs is not None:
            own = self._ops.columns(inputs, *self._columns)
            x = self.add_input(x, self.mixer.output_rows(batch, own))
        return x if self._scalar == 1 else self._ops.scale(x, self._scalar)


class Gemma4(CausalLM):
    layers: list[Gemma4Layer]

    def __init__(self, config: Gemma4Config, weights: Weights) -> None:
        super().__init__(config, weights)
        size, count, eps = config.hidden_size, config.num_hidden_layers, config.rms_norm_eps
        self.embedding_scale = size**0.5
        self.layers = [Gemma4Layer(config, weights[f"layers.{i}"], i) for i in range(count)]
        self.norm = RMSNorm(weights, "norm", size, eps)
        self._inputs = None
        if own := config.hidden_size_per_layer_input:
            self._inputs = PerLayerEmbedding(weights, config.vocab_size, size, count, own, eps)
        self._cap = config.final_logit_softcapping

    def run_layers(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        inputs = self._inputs(batch, x) if self._inputs else None
        for layer in self.layers:
            x = layer(batch, x, inputs)
        return x

    def logits(self, x: Hidden) -> Hidden:
        logits = super().logits(x)
        return self._ops.soft_cap(logits, self._cap) if self._cap else logits
