"""Llama. Mistral's and Mixtral's files have this architecture too, and no windows."""

import re

from minivllm.loader.formats.gguf.architectures.base import (
    BIASES,
    EXPERTS,
    GATED,
    Architecture,
    Fields,
)
from minivllm.loader.formats.gguf.checkpoint import Positive


class LlamaLike(Architecture):
    """An architecture whose family has the fields of `LlamaConfig`."""

    def config(self) -> Fields:
        names = " ".join(self.checkpoint.tensors)
        return super().config() | {
            "activation": "silu",
            "rms_norm_eps": self.get(".attention.layer_norm_rms_epsilon", Positive),
            "rope": self.rope(),
            "attention_bias": bool(re.search(r"attn_\w+\.bias", names)),
            "mlp_bias": bool(re.search(r"ffn_(gate|up|down)\.bias", names)),
        }


class Llama(LlamaLike):
    model_type = "llama"
    tensors = (GATED, BIASES, EXPERTS, r"ffn_gate\.bias|rope_freqs\.weight")
    interleaved_rope = True

    def config(self) -> Fields:
        if not self.get(".expert_count", int, 0):
            return super().config()
        count, used = self.experts()
        mixture = {"num_local_experts": count, "num_experts_per_tok": used}
        return super().config() | mixture | {"architecture": "mixtral"}
