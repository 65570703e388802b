"""Gemma 4. Its layers with a window have other heads, and another rope, than those without."""

from typing import ClassVar

import numpy as np

from minivllm.errors import ModelError
from minivllm.loader.formats.gguf.architectures.base import (
    EXPERTS,
    GATED,
    QK_NORMS,
    Architecture,
    Fields,
    Heads,
)
from minivllm.loader.formats.gguf.checkpoint import Count, Positive
from minivllm.loader.formats.gguf.rope import DEFAULT_THETA, plain_frequencies, read_rope
from minivllm.loader.formats.gguf.rows import Rows

WINDOW_PERIOD = 6
FULL, SLIDING = "full_attention", "sliding_attention"


class Gemma4(Architecture):
    model_type = "gemma4_text"
    tensors = (
        *(GATED, QK_NORMS, EXPERTS),
        r"(post_(attention|ffw)_norm|layer_output_scale|rope_freqs)\.weight",
        r"(pre_ffw_norm_2|post_ffw_norm_[12])\.weight|ffn_(gate_inp|down_exps)\.scale",
        r"(per_layer_(token_embd|model_proj|proj_norm)|inp_gate|proj|post_norm)\.weight",
    )
    names: ClassVar = {
        "layer_scalar": "layer_output_scale.weight",
        "router.proj.weight": "ffn_gate_inp.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }
    activations = "bf16"  # they overflow fp16

    def config(self) -> Fields:
        windows = self.windows(WINDOW_PERIOD)
        kinds = [SLIDING if size else FULL for size in windows]
        shared = self.get(".attention.shared_kv_layers", int, 0)
        owners = kinds[: self.layers - shared] if 0 <= shared < self.layers else []
        if FULL not in kinds or set(owners) != set(kinds):
            raise ModelError(f"{self.checkpoint.path} has an unusable pattern of layers")
        full = kinds.index(FULL)
        local, wide = self.heads(kinds.index(max(kinds))), self.heads(full)
        theta = self.get(".rope.freq_base_swa", Positive, DEFAULT_THETA)
        self._check_whole_ropes(local, wide)
        return (super().config() | self._mixture()) | {
            "activation": "gelu_tanh",
            "rms_norm_eps": self.get(".attention.layer_norm_rms_epsilon", Positive),
            "layer_types": kinds,
            "windows": windows,
            "ropes": {
                FULL: read_rope(self.checkpoint, wide.size),
                SLIDING: (plain_frequencies(theta, local.size).tolist(), 1.0),
            },
            "head_dim": local.size,
            "num_key_value_heads": local.keys,
            "global_head_dim": wide.size,
            "num_global_key_value_heads": wide.keys,
            "attention_k_eq_v": not self.has(f"layers.{full}.self_attn.v_proj.weight"),
            "num_kv_shared_layers": shared,
            "intermediate_size": self.inner_size(0),
            "use_double_wide_mlp": self.inner_size(self.layers - 1) != self.inner_size(0),
            "hidden_size_per_layer_input": self.get(".embedding_length_per_layer_input", int, 0),
            "final_logit_softcapping": self.get(".final_logit_softcapping", float, 0),
        }

    def heads(self, layer: int = 0) -> Heads:
        heads = super().heads(layer)
        if self.windows(WINDOW_PERIOD)[layer]:
            return heads._replace(size=self.get(".attention.key_length_swa", Count))
        return heads

    def read(self, name: str) -> Rows:
        if name.endswith(".layer_scalar") and not self.has(name):  # llama.cpp lets it be absent
            return Rows.of_floats(name, np.ones(1))
        return super().read(name)

    def _mixture(self) -> Fields:
        if "blk.0.ffn_gate_inp.weight" not in self.checkpoint.tensors:
            return {}
        count, used = self.experts()
        inner = self.get(".expert_feed_forward_length", Count)
        return {"num_experts": count, "top_k_experts": used, "moe_intermediate_size": inner}

    def _check_whole_ropes(self, local: Heads, wide: Heads) -> None:
        """Where a part of a head does not turn, the converter gives it huge rope factors."""
        for key, heads in (("dimension_count_swa", local), ("dimension_count", wide)):
            if (size := self.get(f".rope.{key}", Count, heads.size)) != heads.size or size % 2:
                feature = f"rope over {size} of a head's {heads.size} values"
                raise self.checkpoint.unsupported(feature)
