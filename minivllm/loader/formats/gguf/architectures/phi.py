"""Phi-1.5 and Phi-2."""

from minivllm.loader.formats.gguf.architectures.base import (
    BIASES,
    NORM_BIASES,
    Architecture,
    Fields,
)
from minivllm.loader.formats.gguf.checkpoint import Positive


class Phi2(Architecture):
    model_type = "phi"
    tensors = (BIASES, NORM_BIASES, r"output\.bias")
    partial_rope = True

    def config(self) -> Fields:
        return super().config() | {
            "activation": "gelu_tanh",
            "layer_norm_eps": self.get(".attention.layer_norm_epsilon", Positive),
            "rope": self.rope(),
        }
