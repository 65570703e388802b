"""Qwen2, and Qwen3 with or without experts. As in llama.cpp, no layer has a window."""

from typing import ClassVar

from minivllm.loader.formats.gguf.architectures.base import (
    EXPERTS,
    GATED,
    QK_NORMS,
    QKV_BIASES,
    Fields,
)
from minivllm.loader.formats.gguf.architectures.llama import LlamaLike
from minivllm.wire.messages.pooling import HeadLayer


class Qwen2(LlamaLike):
    model_type = "qwen2"
    tensors: ClassVar[tuple[str, ...]] = (GATED, QKV_BIASES)

    def config(self) -> Fields:
        return super().config() | {"windows": [0] * self.layers}


class Qwen3(Qwen2):
    model_type = "qwen3"
    tensors: ClassVar[tuple[str, ...]] = (GATED, QK_NORMS, r"cls\.output\.weight")

    def head(self) -> list[HeadLayer]:
        """For a reranker, the converter keeps the LM head's rows for "yes" and "no"."""
        found = "cls.output.weight" in self.checkpoint.tensors
        return [HeadLayer("linear", "cls.output", 2)] if found else []


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    tensors = (*Qwen3.tensors, EXPERTS)

    def config(self) -> Fields:
        count, used = self.experts()
        return super().config() | {
            "num_experts": count,
            "num_experts_per_tok": used,
            "moe_intermediate_size": self.inner_size(0),
            "norm_topk_prob": self.get(".expert_weights_norm", bool, True),
        }
