"""LFM2. Its files give the last norm the name of an embedding's."""

from typing import ClassVar

from minivllm.loader.formats.gguf.architectures import hybrid
from minivllm.loader.formats.gguf.architectures.base import GATED, QK_NORMS, Fields
from minivllm.loader.formats.gguf.architectures.llama import LlamaLike


class Lfm2(LlamaLike):
    model_type = "lfm2"
    tensors = (GATED, QK_NORMS, r"(token_embd_norm|shortconv\.(conv|in_proj|out_proj))\.weight")
    names: ClassVar = {"embedding_norm.weight": "token_embd_norm.weight"}

    def config(self) -> Fields:
        if self.get(".attention.sliding_window", int, 0):
            raise self.checkpoint.unsupported("a sliding window")
        return super().config() | {
            "recurrent": hybrid.layers_with(self, "shortconv.conv.weight"),
            "conv_taps": hybrid.read_taps(self, ".shortconv.l_cache"),
        }
