"""Qwen3.5 and Qwen3-Next. The converter adds 1 to each norm's weights but the delta net's."""

from typing import ClassVar

from minivllm.loader.formats.gguf.architectures import hybrid
from minivllm.loader.formats.gguf.architectures.base import EXPERTS, QK_NORMS, Fields
from minivllm.loader.formats.gguf.architectures.llama import LlamaLike
from minivllm.loader.formats.gguf.rows import Rows

PROJECTIONS = {
    "in_proj_qkv.weight": "attn_qkv.weight",
    "in_proj_z.weight": "attn_gate.weight",
    "in_proj_b.weight": "ssm_beta.weight",
    "in_proj_a.weight": "ssm_alpha.weight",
    "in_proj_ba.weight": "ssm_ba.weight",
    "in_proj_qkvz.weight": "ssm_in.weight",
}
# Newer files join two projections. For each: the joined tensor, and whether it comes first there.
JOINED = {
    "attn_qkv": ("attn_qkv_gate", True),
    "attn_gate": ("attn_qkv_gate", False),
    "ssm_beta": ("ssm_beta_alpha", True),
    "ssm_alpha": ("ssm_beta_alpha", False),
}
COMMON = (hybrid.SSM, QK_NORMS, r"(post_attention_norm|attn_gate)\.weight")
SEPARATE_GATES = r"(ssm_(beta|alpha|beta_alpha)|attn_qkv_gate)\.weight"
MIXTURE = (EXPERTS, hybrid.SHARED_EXPERT, r"ffn_gate_inp_shexp\.weight")


class Qwen35(LlamaLike):
    model_type = "qwen3_5_text"
    tensors: ClassVar[tuple[str, ...]] = (*COMMON, SEPARATE_GATES, r"ffn_gate\.weight")
    names: ClassVar = hybrid.ssm_names("linear_attn", PROJECTIONS) | {
        "post_attention_layernorm.weight": "post_attention_norm.weight"
    }
    partial_rope = True

    def config(self) -> Fields:
        heads, key_heads, key_size, value_size = hybrid.read_ssm_sizes(self)
        return super().config() | {
            "recurrent": hybrid.layers_with(self, "ssm_conv1d.weight"),
            "linear_conv_kernel_dim": hybrid.read_taps(self, ".ssm.conv_kernel"),
            "linear_num_value_heads": heads,
            "linear_num_key_heads": key_heads,
            "linear_key_head_dim": key_size,
            "linear_value_head_dim": value_size,
            "tiled_heads": True,
        }

    def read(self, name: str) -> Rows:
        if ".in_proj_" in name:
            return self._projection(self.stored_name(name))
        rows = super().read(name)
        if name.endswith("A_log"):
            return hybrid.as_log_rates(rows)
        shifted = name.endswith("norm.weight") and "linear_attn" not in name
        return rows.map(lambda weights: weights - 1) if shifted else rows

    def _projection(self, stored: str) -> Rows:
        word = stored.split(".")[2]
        joined, is_first = JOINED.get(word, (word, True))
        if joined == word or stored.replace(word, joined) not in self.checkpoint.tensors:
            return self.stored(stored)
        heads, _, _, value_size = hybrid.read_ssm_sizes(self)
        second = heads * value_size if joined == "attn_qkv_gate" else heads
        rows = self.stored(stored.replace(word, joined))
        return rows.take(slice(-second) if is_first else slice(-second, None))


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    tensors: ClassVar[tuple[str, ...]] = (*COMMON, SEPARATE_GATES, *MIXTURE)

    def config(self) -> Fields:
        count, used = self.experts()
        shared = self.checkpoint.tensor("blk.0.ffn_down_shexp.weight").shape[-1]
        return super().config() | {
            "num_experts": count,
            "num_experts_per_tok": used,
            "moe_intermediate_size": self.inner_size(0),
            "shared_expert_intermediate_size": shared,
        }


class Qwen3Next(Qwen35Moe):
    """Its value heads stay in their order. Only older files keep `in_proj_qkvz` whole."""

    model_type = "qwen3_next"
    tensors = (*COMMON, *MIXTURE, r"ssm_(ba|in)\.weight")

    def config(self) -> Fields:
        fused = ["ba", "qkvz"] if any(hybrid.layers_with(self, "ssm_in.weight")) else ["ba"]
        return super().config() | {"tiled_heads": False, "fused_projections": fused}
