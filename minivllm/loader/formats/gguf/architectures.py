"""The GGUF architectures that we run, and the checks that need no more than a file's header."""

import re
from typing import Annotated, NamedTuple

import msgspec
from gguf import MODEL_ARCH

from minivllm.errors import ModelError
from minivllm.loader.formats.gguf.blocks import CODECS, WIDENED
from minivllm.loader.formats.gguf.checkpoint import FLOAT_PRECISIONS, Checkpoint

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
# Patterns for the names of tensors, without a layer's prefix.
COMMON = r"(token_embd|output|(output|attn)_norm|attn_(q|k|v|qkv|output)|ffn_(up|down))\.weight"
GATED = r"ffn_(norm|gate)\.weight"
QKV_BIASES = r"attn_(q|k|v|qkv)\.bias"
BIASES = rf"{QKV_BIASES}|(attn_output|ffn_(up|down))\.bias"
NORM_BIASES = r"\w+_norm\.bias"
QK_NORMS = r"attn_[qk]_norm\.weight"


class Architecture(NamedTuple):
    id: MODEL_ARCH
    model_type: str  # transformers' name
    tensors: tuple[str, ...]  # what it may have besides COMMON
    interleaved_rope: bool = False  # whether the rows of Q and K are permuted into pairs
    norm_offset: int = 0  # what the converter has added to each norm's weights
    activations: str = "fp16"  # on a GPU


ARCHITECTURES = {
    "gpt2": Architecture(
        MODEL_ARCH.GPT2, "gpt2", (BIASES, NORM_BIASES, r"(position_embd|ffn_norm)\.weight")
    ),
    "llama": Architecture(  # and Mistral
        MODEL_ARCH.LLAMA,
        "llama",
        (GATED, BIASES, r"ffn_gate\.bias|rope_freqs\.weight"),
        interleaved_rope=True,
    ),
    "qwen2": Architecture(MODEL_ARCH.QWEN2, "qwen2", (GATED, QKV_BIASES)),
    "qwen3": Architecture(MODEL_ARCH.QWEN3, "qwen3", (GATED, QK_NORMS)),
    "phi2": Architecture(MODEL_ARCH.PHI2, "phi", (BIASES, NORM_BIASES, r"output\.bias")),
    "gemma3": Architecture(
        MODEL_ARCH.GEMMA3,
        "gemma3_text",
        (GATED, QK_NORMS, r"post_(attention|ffw)_norm\.weight"),
        norm_offset=1,
        activations="bf16",  # they overflow fp16
    ),
}


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


def attention_heads(checkpoint: Checkpoint) -> Heads:
    heads = checkpoint.get(".attention.head_count", Count)
    size = checkpoint.get(".embedding_length", Count) // heads
    return Heads(
        heads,
        checkpoint.get(".attention.head_count_kv", Count, heads),
        checkpoint.get(".attention.key_length", Count, size),
    )


def unsupported(checkpoint: Checkpoint, feature: str) -> ModelError:
    return ModelError(f"{checkpoint.path} has {feature}, which we do not run from GGUF")


def check_architecture(file: str, name: str) -> None:
    if name not in ARCHITECTURES:
        raise ModelError(
            f"{file} has the architecture {name!r}; from GGUF we run {', '.join(ARCHITECTURES)}"
        )


def check_supported(checkpoint: Checkpoint) -> None:
    """Refuse a file with anything that we would not use, since its answers would be wrong."""
    path = checkpoint.path
    if (kind := checkpoint.get("general.type", str, "model")) != "model":
        raise ModelError(f"{path} is not a model: its GGUF type is {kind!r}")
    check_architecture(str(path), name := checkpoint.architecture)
    if checkpoint.get(".expert_count", int, 0):
        raise ModelError(f"{path} is a {name} with experts, which we do not run from GGUF")
    known = re.compile("|".join((COMMON, *ARCHITECTURES[name].tensors)))
    layers = checkpoint.get(".block_count", Count)
    for tensor in checkpoint.tensors.values():
        layer = re.match(r"blk\.(\d{1,9})\.", tensor.name)
        start = layer.end() if layer and int(layer[1]) < layers else 0
        if not known.fullmatch(tensor.name, start):
            raise ModelError(f"{path} has the tensor {tensor.name}, which our {name} does not use")
        readable = {*FLOAT_PRECISIONS, *CODECS, *WIDENED} if tensor.shape[1:] else FLOAT_PRECISIONS
        if tensor.kind not in readable:
            cause = (
                f"the tensor {tensor.name} has the type {tensor.kind.name}, which we do not read"
            )
            raise ModelError(f"{path}: {cause}")
