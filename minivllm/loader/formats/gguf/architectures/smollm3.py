"""SmolLM3."""

from minivllm.loader.formats.gguf.architectures.base import GATED, Fields
from minivllm.loader.formats.gguf.architectures.llama import LlamaLike

NO_ROPE_PERIOD = 4  # unless the file says, every fourth layer has no rope


class SmolLM3(LlamaLike):
    model_type = "smollm3"
    tensors = (GATED,)
    interleaved_rope = True

    def config(self) -> Fields:
        usual = [(layer + 1) % NO_ROPE_PERIOD for layer in range(self.layers)]
        has_rope = self.for_each_layer(".attention.rope_pattern", int | bool, usual)
        fields = {"has_rope": list(map(bool, has_rope)), "windows": [0] * self.layers}
        return super().config() | fields
