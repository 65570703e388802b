"""A model, as the preparer describes it to every stage."""

from typing import Any

from msgspec import field

from minivllm.wire.messages.base import Message
from minivllm.wire.messages.images import VisionConfig
from minivllm.wire.messages.pooling import PoolerConfig


class Quantization(Message, tag="Quantization"):
    """How a safetensors checkpoint's weights are quantized, as its config says."""

    method: str  # "awq", "gptq", "gptq_v2", "compressed-tensors" or "fp8"
    bits: int  # of most modules
    blocks: list[tuple[int, int]]  # the outputs and inputs that may share a scale; -1 is all


class Manifest(Message, tag="Manifest"):
    """A model whose files are on disk. `instance` tells two loads apart."""

    instance: int
    name: str
    weight_files: list[str]
    weight_digests: list[str]  # of those files
    config_digest: str
    tokenizer_file: str
    decoder: dict[str, Any]  # the fields of a `DecoderSpec` or a `TransformersConfig`
    vocab_size: int
    context_length: int
    eos_tokens: list[int]
    missing_tokens: list[int]  # ids that the model has and the tokenizer lacks
    sampling: dict[str, Any]  # the model's defaults, by their names in `Sampling`
    chat_templates: dict[str, str]  # "default", and perhaps "tool_use"
    special_tokens: dict[str, str]  # such as "bos_token", for the templates
    pooling: list[str]  # the modes whose vectors are joined into an embedding
    cannot_embed: str = ""  # the reason, if the model cannot
    cannot_generate: str = ""
    vocabulary_digest: str = ""
    draft: "Manifest | None" = None  # the model that proposes draft tokens for this one
    origin: str = ""  # with `commit`, where another machine can get the same files
    commit: str | None = None
    quantization: Quantization | None = None
    pooler: PoolerConfig = field(default_factory=PoolerConfig)
    vision: VisionConfig | None = None


class ModelInfo(Message, tag="ModelInfo"):
    """What clients may ask about a model."""

    architecture: str = ""
    format: str = ""  # "gguf" or "safetensors"
    quantization: str = ""  # such as "Q4_K_M", if it is known
    size: int = 0  # bytes of its weight files
    digest: str = ""  # SHA-256, in hex
    hidden_size: int = 0
    chat_template: str = ""
    capabilities: list[str] = []  # of "completion", "tools", "thinking" and "embedding"
