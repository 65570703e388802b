"""Make a manifest's description of a GGUF model from the file's metadata."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minivllm.loader.description import model_fields, sampling_defaults
from minivllm.loader.formats.gguf.architectures import architecture_of
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.formats.gguf.encoder_vocabulary import EncoderVocabulary
from minivllm.loader.formats.gguf.heads import describe_heads
from minivllm.loader.formats.gguf.rope import yarn_length
from minivllm.loader.formats.gguf.vocabulary import Vocabulary

TEMPLATES = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def describe(files: Sequence[Path], tokenizer_file: Path) -> dict[str, Any]:
    """Write the tokenizer, and return the manifest's other fields."""
    checkpoint = Checkpoint(files, vocabulary=True)
    file = architecture_of(checkpoint)
    vocabulary = (EncoderVocabulary if file.bidirectional else Vocabulary)(checkpoint)
    tokenizer = vocabulary.tokenizer()
    tokenizer.save(str(tokenizer_file), pretty=False)
    special_tokens = vocabulary.special_tokens()
    bos = special_tokens.get("bos_token", "")
    adds_bos = tokenizer.encode("a").tokens[:1] == [bos]
    decoder = file.config()
    return {
        **model_fields(decoder, vocabulary.original_ids(), yarn_length(checkpoint)),
        "eos_tokens": vocabulary.end_tokens(),
        "sampling": sampling_defaults(_sampling(checkpoint), f"the sampling of {checkpoint.path}"),
        "chat_templates": _templates(checkpoint, bos if adds_bos else ""),
        "special_tokens": special_tokens,
        **describe_heads(file, decoder),
    }


def _templates(checkpoint: Checkpoint, bos: str) -> dict[str, str]:
    """llama.cpp begins a chat with the tokenizer's BOS, even if the template writes none."""
    found = {name: checkpoint.get(key, str, "") for name, key in TEMPLATES.items()}
    return {
        name: text if bos in text or "bos_token" in text else "{{ bos_token }}" + text
        for name, text in found.items()
        if text
    }


def _sampling(checkpoint: Checkpoint) -> dict[str, Any]:
    """Rounding turns a float32, such as 0.699999988, back into what the model's makers wrote."""
    keys = {name: f"general.sampling.{key}" for name, key in SAMPLING.items()}
    found = {name: checkpoint.get(key, int | float, None) for name, key in keys.items()}
    return {name: round(value, 6) for name, value in found.items() if value is not None}
