"""The GGUF architectures that we run, and the checks that need no more than a file's header."""

import re

from minivllm.errors import ModelError
from minivllm.loader.formats.gguf.architectures import (
    encoders,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    granite_hybrid,
    lfm2,
    llama,
    phi,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from minivllm.loader.formats.gguf.architectures.base import COMMON, Architecture
from minivllm.loader.formats.gguf.blocks import CODECS, WIDENED
from minivllm.loader.formats.gguf.checkpoint import FLOAT_PRECISIONS, Checkpoint

# By a file's `general.architecture`.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "gpt2": gpt2.GPT2,
    "llama": llama.Llama,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3moe": qwen.Qwen3Moe,
    "qwen3next": qwen3_5.Qwen3Next,
    "qwen35": qwen3_5.Qwen35,
    "qwen35moe": qwen3_5.Qwen35Moe,
    "lfm2": lfm2.Lfm2,
    "gpt-oss": gpt_oss.GptOss,
    "smollm3": smollm3.SmolLM3,
    "granite": granite.Granite,
    "granitemoe": granite.Granite,
    "granitehybrid": granite_hybrid.GraniteHybrid,
    "phi2": phi.Phi2,
    "phi3": phi3.Phi3,
    "gemma3": gemma3.Gemma3,
    "gemma4": gemma4.Gemma4,
    "bert": encoders.Bert,
    "modern-bert": encoders.ModernBert,
    "nomic-bert": encoders.NomicBert,
}


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    return ARCHITECTURES[checkpoint.architecture](checkpoint)


def check_kind(file: str, kind: object, name: str) -> None:
    """`kind` and `name` are the file's `general.type` and `general.architecture`."""
    if kind != "model":
        what = {"adapter": ", a LoRA adapter", "mmproj": ", an image encoder"}.get(str(kind), "")
        raise ModelError(f"{file} is not a model: its GGUF type is {kind!r}{what}")
    if name not in ARCHITECTURES:
        raise ModelError(
            f"{file} has the architecture {name!r}; from GGUF we run {', '.join(ARCHITECTURES)}"
        )


def check_supported(checkpoint: Checkpoint) -> None:
    """Refuse a file with anything that we would not use, since its answers would be wrong."""
    path = checkpoint.path
    name = checkpoint.architecture
    check_kind(str(path), checkpoint.get("general.type", str, "model"), name)
    if checkpoint.get("prism.hadamard.version", int, 0):
        raise checkpoint.unsupported("weights with a Hadamard transform folded in")
    known = re.compile("|".join((COMMON, *ARCHITECTURES[name].tensors)))
    file = architecture_of(checkpoint)
    file.head()  # it refuses a classifier that we cannot run
    for tensor in checkpoint.tensors.values():
        layer = re.match(r"blk\.(\d{1,9})\.", tensor.name)
        if layer and file.layers <= int(layer[1]) < file.blocks:
            continue
        start = layer.end() if layer and int(layer[1]) < file.layers else 0
        if not known.fullmatch(tensor.name, start):
            raise ModelError(f"{path} has the tensor {tensor.name}, which our {name} does not use")
        readable = {*FLOAT_PRECISIONS, *CODECS, *WIDENED} if tensor.shape[1:] else FLOAT_PRECISIONS
        if tensor.kind not in readable:
            cause = (
                f"the tensor {tensor.name} has the type {tensor.kind.name}, which we do not read"
            )
            raise ModelError(f"{path}: {cause}")
