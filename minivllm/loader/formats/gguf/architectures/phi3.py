"""Phi-3 and Phi-4. Their fused projections stay fused, and longrope's factors are two tensors."""

from minivllm.loader.formats.gguf.architectures.base import Fields
from minivllm.loader.formats.gguf.architectures.llama import LlamaLike
from minivllm.loader.formats.gguf.checkpoint import LONG_FACTORS, SHORT_FACTORS, Count
from minivllm.loader.formats.gguf.rope import RopeFields, read_longrope


class Phi3(LlamaLike):
    model_type = "phi3"
    tensors = (r"(ffn_norm|rope_factors_(long|short))\.weight",)
    partial_rope = True

    def config(self) -> Fields:
        fields = super().config()
        window = self.get(".attention.sliding_window", int, 0)
        if 0 < window < fields["max_position_embeddings"]:
            fields["window"] = window
        if self._has_longrope():
            fields["short_rope"] = read_longrope(self.checkpoint, self.rope_size(), SHORT_FACTORS)
            fields["short_length"] = self.get(".rope.scaling.original_context_length", Count)
        return fields

    def rope(self) -> RopeFields:
        if self._has_longrope():
            return read_longrope(self.checkpoint, self.rope_size(), LONG_FACTORS)
        return super().rope()

    def _has_longrope(self) -> bool:
        return not self.checkpoint.tensors.keys().isdisjoint((LONG_FACTORS, SHORT_FACTORS))
