"""Granite, with or without experts."""

from typing import ClassVar

from minivllm.loader.formats.gguf.architectures.base import Fields
from minivllm.loader.formats.gguf.architectures.llama import Llama, LlamaLike
from minivllm.loader.formats.gguf.checkpoint import Positive


class Granite(LlamaLike):
    model_type = "granite"
    tensors: ClassVar[tuple[str, ...]] = Llama.tensors
    interleaved_rope = True
    activations = "bf16"  # its multipliers make them large

    def config(self) -> Fields:
        uses_rope = self.get(".rope.scaling.finetuned", bool, True)
        fields = super().config() | self.multipliers() | self.rope_switch(uses_rope)
        if not self.get(".expert_count", int, 0):
            return fields
        count, used = self.experts()
        mixture = {"num_local_experts": count, "num_experts_per_tok": used}
        return fields | mixture | {"architecture": "granitemoe"}

    def rope_switch(self, uses_rope: bool) -> Fields:
        if not uses_rope:
            raise self.checkpoint.unsupported("attention without rope")
        return {}

    def multipliers(self) -> Fields:
        """A scale that is absent or 0 has no effect."""
        return {
            "embedding_multiplier": self.get(".embedding_scale", float, 0) or 1,
            "attention_multiplier": self.get(".attention.scale", float, 0)
            or self.heads().size ** -0.5,
            "residual_multiplier": self.get(".residual_scale", float, 0) or 1,
            "logits_scaling": self.get(".logit_scale", Positive),
        }
