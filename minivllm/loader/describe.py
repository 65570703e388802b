"""Let transformers read a model's config and tokenizer, since it knows their old forms."""

import json
from pathlib import Path
from typing import Any

import msgspec
import transformers
from tokenizers import normalizers

from minivllm.errors import ModelError
from minivllm.loader.describe_heads import describe_heads, is_classifier
from minivllm.loader.description import model_fields, sampling_defaults
from minivllm.loader.pooling import read_pipeline
from minivllm.loader.vision import read_vision
from minivllm.models.config import ModelConfig, Unsupported
from minivllm.models.encoders.base import EncoderConfig
from minivllm.models.registry import ENCODERS, FAMILIES
from minivllm.models.transformers.config import TransformersConfig, refusal, transformers_config


def describe(folder: Path, tokenizer_file: Path) -> dict[str, Any]:
    """Write the tokenizer as `AutoTokenizer` builds it, and return the manifest's other fields."""
    try:
        config = _config(folder)
        model = _model_config(config)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"config.json is not usable: {' '.join(str(error).split())}") from None
    try:
        wrapper: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer = wrapper.backend_tokenizer
    except Exception as error:
        raise ModelError(f"the tokenizer is not usable: {' '.join(str(error).split())}") from None
    pipeline = read_pipeline(folder)
    if pipeline.lower_case and isinstance(model, EncoderConfig):
        steps = (normalizers.Lowercase(), tokenizer.normalizer)
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.save(str(tokenizer_file), pretty=False)

    path = folder / "generation_config.json"
    generation = json.loads(path.read_text()) if path.exists() else {}
    stated = json.loads((folder / "config.json").read_text())  # a class's default is no evidence
    holders = (generation, stated, stated.get("text_config") or {})
    ends = [*(each.get("eos_token_id") for each in holders), wrapper.eos_token_id]
    templates = wrapper.chat_template or {}
    cannot_generate = _why_no_text(config, model)
    if cannot_generate and not isinstance(model, EncoderConfig):
        model.tie_word_embeddings = True  # its embedding stands in for the head, and is never read
    decoder = {"architecture": config.model_type, **msgspec.to_builtins(model)}
    return {
        **model_fields(decoder, tokenizer.get_vocab(), _yarn_length(config.get_text_config())),
        "cannot_generate": cannot_generate,
        "eos_tokens": _end_tokens(ends, model.vocab_size),
        "sampling": sampling_defaults(generation, "generation_config.json"),
        "chat_templates": {"default": templates} if isinstance(templates, str) else templates,
        "special_tokens": {
            k: v for k, v in wrapper.special_tokens_map.items() if isinstance(v, str)
        },
        **describe_heads(config, model, wrapper, pipeline),
        **(read_vision(folder, config, wrapper) if isinstance(model, ModelConfig) else {}),
    }


def _config(folder: Path) -> Any:
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        version = transformers.__version__
        raise refusal(kind, f"transformers {version} does not know it, and its own code never runs")
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _model_config(hf: Any) -> ModelConfig | TransformersConfig:
    if hf.model_type in ENCODERS and not getattr(hf, "is_decoder", False):
        try:
            return ENCODERS[hf.model_type][0].from_transformers(hf)
        except Unsupported as error:
            raise refusal(hf.model_type, f"it has {error}") from None
    if hf.model_type not in FAMILIES:
        return transformers_config(hf, "it is not in the table of architectures")
    config_type, _ = FAMILIES[hf.model_type]
    try:
        return config_type.from_transformers(hf)
    except Unsupported as error:
        reason = f"it has {error}"
    try:
        return transformers_config(hf, reason)
    except ModelError:  # its cause, such as recurrent layers, is not what stops our own layers
        raise refusal(hf.model_type, reason) from None


def _end_tokens(stated: list[Any], vocab_size: int) -> list[int]:
    """Each source gives an id, a list or nothing. Placeholders, such as -1, are left out."""
    tokens = [token for each in stated for token in (each if isinstance(each, list) else [each])]
    if odd := [each for each in tokens if not isinstance(each, int | float | None)]:
        raise ModelError(f"the model's eos_token_id is not usable: {odd[0]!r} is no token id")
    ids = (int(each) for each in tokens if each is not None and 0 <= each < vocab_size)
    return list(dict.fromkeys(ids))


def _yarn_length(hf: Any) -> float:
    """Return the context that YaRN gives, or 0. Each type of layer may have its own rope."""
    given = getattr(hf, "rope_parameters", None) or {}
    ropes = [each for each in (given, *given.values()) if isinstance(each, dict)]
    yarns = [each for each in ropes if each.get("rope_type") == "yarn" and each.get("factor")]
    return max((y["factor"] * y["original_max_position_embeddings"] for y in yarns), default=0)


def _why_no_text(config: Any, model: ModelConfig | TransformersConfig) -> str:
    if is_classifier(config):
        return "it is a classifier or a reranker, which gives scores"
    if isinstance(model, EncoderConfig):
        return "it is an encoder"
    if not model.tie_word_embeddings and _saved_without_head(config):
        return "its checkpoint is for embeddings, and has no head"
    return ""


def _saved_without_head(config: Any) -> bool:
    """True for a `LlamaModel`, not `LlamaForCausalLM` or `GPT2LMHeadModel`."""
    name = (config.architectures or [""])[0]
    return name.endswith("Model") and "LMHead" not in name
