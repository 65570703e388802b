"""The text model of SmolVLM and Idefics 3, which is a Llama."""

from typing import Any, Self

from minivllm.models.config import Unsupported
from minivllm.models.llama import LlamaConfig


class SmolVLMConfig(LlamaConfig):
    @classmethod
    def from_transformers(cls, hf: Any, **computed: Any) -> Self:
        if (kind := hf.text_config.model_type) != "llama":
            raise Unsupported(f"a text model of the type {kind!r}")
        return super().from_transformers(hf.text_config, tie_word_embeddings=hf.tie_word_embeddings)
