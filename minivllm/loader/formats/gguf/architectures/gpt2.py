"""GPT-2. The converter has transposed its Conv1D weights."""

from minivllm.loader.formats.gguf.architectures.base import (
    BIASES,
    NORM_BIASES,
    Architecture,
    Fields,
)
from minivllm.loader.formats.gguf.checkpoint import Positive


class GPT2(Architecture):
    model_type = "gpt2"
    tensors = (BIASES, NORM_BIASES, r"(position_embd|ffn_norm)\.weight")

    def config(self) -> Fields:
        epsilon = self.get(".attention.layer_norm_epsilon", Positive)
        return super().config() | {"activation": "gelu_tanh", "layer_norm_epsilon": epsilon}
