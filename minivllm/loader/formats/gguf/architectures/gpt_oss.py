"""gpt-oss. The converter has put its experts' gates and values apart, and keeps their MXFP4."""

from typing import ClassVar

from minivllm.loader.formats.gguf.architectures.base import EXPERTS, QKV_BIASES, Fields
from minivllm.loader.formats.gguf.architectures.llama import LlamaLike
from minivllm.loader.formats.gguf.rope import RopeFields, read_rope

WINDOW_PERIOD = 2


class GptOss(LlamaLike):
    model_type = "gpt_oss"
    tensors = (
        EXPERTS,
        QKV_BIASES,
        r"(attn_output|ffn_gate_inp|ffn_(gate|up|gate_up|down)_exps)\.bias",
        r"(attn_sinks|post_attention_norm)\.weight",
    )
    names: ClassVar = {"self_attn.sinks": "attn_sinks.weight"}
    activations = "bf16"  # they overflow fp16

    def config(self) -> Fields:
        count, used = self.experts()
        return super().config() | {
            "activation": "swiglu_oai",
            "windows": self.windows(WINDOW_PERIOD),
            "num_local_experts": count,
            "num_experts_per_tok": used,
        }

    def rope(self) -> RopeFields:
        """The published models do not truncate YaRN's range, and their first files do not say."""
        return read_rope(self.checkpoint, self.rope_size(), truncate=False)
