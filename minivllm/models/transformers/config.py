"""Decide from a config alone, before any weights are fetched, whether transformers can run it."""

import inspect
import json
from typing import Any

import msgspec
import torch
import transformers

from minivllm.errors import ModelError
from minivllm.models.config import Unsupported, read_windows

UNSTATED_CONTEXT = 2048


class TransformersConfig(msgspec.Struct):
    architecture: str
    reason: str  # why our own layers cannot run it
    config: str  # JSON
    hidden_size: int
    vocab_size: int
    max_position_embeddings: int
    tie_word_embeddings: bool


def refusal(architecture: str, cause: object) -> ModelError:
    return ModelError(f"minivllm cannot run this {architecture!r} model: {cause}")


def transformers_config(config: Any, reason: str) -> TransformersConfig:
    kind = config.model_type
    text = config.get_text_config()
    classes: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in classes and hasattr(config, "vision_config"):
        raise refusal(kind, "it is a vision model, and not one whose text model runs alone")
    if config.is_encoder_decoder or type(config) not in classes:
        raise refusal(kind, "it is not a decoder that generates text")
    try:
        read_windows(text)
    except Unsupported as error:
        raise refusal(kind, f"it has {error}") from None
    if not hasattr(inspect.getmodule(classes[type(config)]), "ALL_ATTENTION_FUNCTIONS"):
        raise refusal(kind, "its layers do not use transformers' AttentionInterface")
    fields = _plain(json.loads(config.to_json_string(use_diff=False)))
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(read_config(json.dumps(fields)))
    head = empty.get_output_embeddings()
    return TransformersConfig(
        architecture=kind,
        reason=reason,
        config=json.dumps(fields),
        hidden_size=head.weight.shape[1],
        vocab_size=text.vocab_size,
        max_position_embeddings=_context_length(text),
        tie_word_embeddings=head.weight is empty.get_input_embeddings().weight,
    )


def read_config(text: str) -> Any:
    fields = json.loads(text)
    return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys by which a config could name code, kernels or other files to load."""
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if not key.startswith(("_", "auto_map", "transformers_")) and "implementation" not in key
    }


def _context_length(config: Any) -> int:
    """Past its first length, longrope turns every position anew, which no cache could follow."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None) or UNSTATED_CONTEXT
