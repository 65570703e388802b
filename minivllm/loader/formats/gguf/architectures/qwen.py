"""Qwen2 and Qwen3. As in llama.cpp, no layer has a window."""

from minivllm.loader.formats.gguf.architectures.base import GATED, QK_NORMS, QKV_BIASES, Fields
from minivllm.loader.formats.gguf.architectures.llama import LlamaLike


class Qwen2(LlamaLike):
    model_type = "qwen2"
    tensors = (GATED, QKV_BIASES)

    def config(self) -> Fields:
        return super().config() | {"windows": [0] * self.layers}


class Qwen3(Qwen2):
    model_type = "qwen3"
    tensors = (GATED, QK_NORMS)
