"""Gemma 3. The converter adds 1 to each norm's weights."""

from minivllm.loader.formats.gguf.architectures.base import GATED, QK_NORMS, Architecture, Fields
from minivllm.loader.formats.gguf.checkpoint import Positive
from minivllm.loader.formats.gguf.rope import DEFAULT_THETA, plain_frequencies
from minivllm.loader.formats.gguf.rows import Rows

WINDOW_PERIOD = 6  # five layers with a window, then one without
LAYERS_OF_27B = 62  # the one size whose attention scale is not its head's; the file does not say


class Gemma3(Architecture):
    model_type = "gemma3_text"
    tensors = (GATED, QK_NORMS, r"post_(attention|ffw)_norm\.weight")
    activations = "bf16"  # they overflow fp16

    def config(self) -> Fields:
        if self.get(".final_logit_softcapping", float, 0):
            raise self.checkpoint.unsupported("soft-capping")
        fields = super().config()
        heads = self.heads()
        windows = self.windows(WINDOW_PERIOD)
        theta = self.get(".rope.freq_base_swa", Positive, DEFAULT_THETA)
        local_rope = (plain_frequencies(theta, heads.size).tolist(), 1.0)
        width = fields["hidden_size"] // heads.queries
        return fields | {
            "activation": "gelu_tanh",
            "rms_norm_eps": self.get(".attention.layer_norm_rms_epsilon", Positive),
            "query_pre_attn_scalar": width if self.layers == LAYERS_OF_27B else heads.size,
            "windows": windows,
            "layer_types": ["sliding_attention" if size else "full_attention" for size in windows],
            "ropes": {"full_attention": self.rope(), "sliding_attention": local_rope},
        }

    def read(self, name: str) -> Rows:
        rows = super().read(name)
        return rows.map(lambda weights: weights - 1) if name.endswith("norm.weight") else rows
