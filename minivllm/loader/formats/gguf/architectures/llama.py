"""Llama. Mistral's files have this architecture too."""

import re

from minivllm.loader.formats.gguf.architectures.base import BIASES, GATED, Architecture, Fields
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
    tensors = (GATED, BIASES, r"ffn_gate\.bias|rope_freqs\.weight")
    interleaved_rope = True
