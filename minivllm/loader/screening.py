"""Refuse a kind of model that we cannot run, before the seconds that transformers takes to import.

A model that passes may still be refused once transformers has read its config.
"""

import re
from typing import Any

from minivllm.errors import ModelError
from minivllm.loader.formats.safetensors_files import INDEX, WEIGHTS
from minivllm.loader.sources import Source
from minivllm.utils.logs import log

ADAPTER = "adapter_config.json"
OTHER_HEAD = re.compile(
    r"For((?!Sequence)\w*Classification|QuestionAnswering|MultipleChoice|\w*Reward\w*)$"
)
# As in the registry, which imports torch.
ENCODERS = (
    *("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet"),
    *("modernbert", "nomic_bert"),
)
ENCODER = re.compile(r"(?!modernbert-decoder).*bert|(electra|mpnet|longformer|big_bird)$")
# Those for which transformers has no class that runs the text model alone.
VISION = re.compile(
    r"llava|idefics(?!3)|paligemma|internvl|qwen2_vl|qwen2_5_vl|qwen3_vl|clip|siglip|blip"
)


def check_config(config: dict[str, Any]) -> None:
    if what := _other_kind(config):
        raise ModelError(f"minivllm cannot run this {config['model_type']!r} model: {what}")


def check_adapter(source: Source, model: str, has_config: bool) -> None:
    """Refuse a LoRA adapter, and say so if one lies beside a model's own weights."""
    names = source.names()
    if ADAPTER not in names and (names or source.size(ADAPTER) is None):  # a URL lists nothing
        return
    if not has_config or (names and WEIGHTS not in names and INDEX not in names):
        raise ModelError(
            f"{model} is a LoRA adapter ({ADAPTER}), not a model. Give its base model as `model`, "
            "and name the adapter in `adapters`"
        )
    log.warning(f"the LoRA adapter beside the weights ({ADAPTER}) is not applied", model=model)


def _other_kind(config: dict[str, Any]) -> str | None:
    kind, listed = config["model_type"], config.get("architectures")
    name = str(listed[0]) if isinstance(listed, list) and listed else ""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    if VISION.match(kind) or ("patch_size" in text and "vocab_size" not in text):
        return "it is a vision model, and not one whose text model runs alone"
    if OTHER_HEAD.search(name):
        return f"no route gives the results of its head ({name})"
    if kind in ENCODERS:
        return None
    if config.get("is_encoder_decoder") or kind in ("t5", "mt5"):
        return "it is not a decoder, but an encoder-decoder"
    if (ENCODER.match(kind) or name.endswith("ForMaskedLM")) and not config.get("is_decoder"):
        return f"it is an encoder, and of those only these run: {', '.join(ENCODERS)}"
    if any(map(_looks_both_ways, (config, text))):
        return "its attention looks in both directions"
    return None


def _looks_both_ways(config: dict[str, Any]) -> bool:
    gemma = config.get("use_bidirectional_attention") in (True, "all")
    return gemma or config.get("is_causal") is False
