"""The families that run on our own layers."""

from collections.abc import Callable
from typing import Any

import msgspec

from minivllm.layers.weights import Weights
from minivllm.models import (
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    granite_hybrid,
    lfm2,
    llama,
    mistral,
    mixtral,
    phi,
    phi3,
    qwen,
    qwen3_5,
    qwen3_moe,
    smollm3,
    smolvlm,
)
from minivllm.models.causal_lm import CausalLM
from minivllm.models.config import ModelConfig
from minivllm.models.encoders import bert, modernbert, mpnet, nomic_bert
from minivllm.models.encoders.base import Encoder, EncoderConfig

# By the `model_type` of config.json.
FAMILIES: dict[str, tuple[type[ModelConfig], Callable[[Any, Weights], CausalLM]]] = {
    "gpt2": (gpt2.GPT2Config, gpt2.GPT2),
    "llama": (llama.LlamaConfig, llama.Llama),
    "mistral": (mistral.MistralConfig, llama.Llama),
    "qwen2": (qwen.Qwen2Config, llama.Llama),
    "qwen3": (qwen.Qwen3Config, llama.Llama),
    "qwen3_moe": (qwen3_moe.Qwen3MoeConfig, llama.Llama),
    "mixtral": (mixtral.MixtralConfig, llama.Llama),
    "gpt_oss": (gpt_oss.GptOssConfig, llama.Llama),
    "smollm3": (smollm3.SmolLM3Config, llama.Llama),
    "phi3": (phi3.Phi3Config, llama.Llama),
    "gemma4_text": (gemma4.Gemma4Config, gemma4.Gemma4),
    "gemma4": (gemma4.Gemma4Config, gemma4.Gemma4),
    "granite": (granite.GraniteConfig, granite.Granite),
    "granitemoe": (granite.GraniteMoeConfig, granite.Granite),
    "granitemoehybrid": (granite_hybrid.GraniteHybridConfig, granite.Granite),
    "lfm2": (lfm2.Lfm2Config, llama.Llama),
    "qwen3_next": (qwen3_5.Qwen3NextConfig, llama.Llama),
    "qwen3_5_text": (qwen3_5.Qwen35Config, llama.Llama),
    "qwen3_5": (qwen3_5.Qwen35Config, llama.Llama),
    "qwen3_5_moe_text": (qwen3_5.Qwen35MoeConfig, llama.Llama),
    "qwen3_5_moe": (qwen3_5.Qwen35MoeConfig, llama.Llama),
    "phi": (phi.PhiConfig, phi.Phi),
    "gemma3_text": (gemma3.Gemma3Config, gemma3.Gemma3),
    "gemma3": (gemma3.Gemma3Config, gemma3.Gemma3),
    "idefics3": (smolvlm.SmolVLMConfig, llama.Llama),
    "smolvlm": (smolvlm.SmolVLMConfig, llama.Llama),
}
ENCODERS: dict[str, tuple[type[EncoderConfig], Callable[[Any, Weights], Encoder]]] = {
    "bert": (bert.BertConfig, bert.Bert),
    "roberta": (bert.RobertaConfig, bert.Bert),
    "xlm-roberta": (bert.RobertaConfig, bert.Bert),
    "camembert": (bert.RobertaConfig, bert.Bert),
    "distilbert": (bert.DistilBertConfig, bert.Bert),
    "mpnet": (mpnet.MPNetConfig, bert.Bert),
    "modernbert": (modernbert.ModernBertConfig, modernbert.ModernBert),
    "nomic_bert": (nomic_bert.NomicBertConfig, nomic_bert.NomicBert),
}
# The others once ran on transformers' layers, and a snapshot from those has other bits.
FIRST_FAMILIES = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "phi", "gemma3_text", "gemma3")


def build_model(description: dict[str, Any], weights: Weights, length: int) -> CausalLM | Encoder:
    """`description` is a manifest's: the architecture, and the fields of its family's config."""
    config_type, model_type = (FAMILIES | ENCODERS)[description["architecture"]]
    model = model_type(msgspec.convert(description, config_type).for_length(length), weights)
    model.layers[-1].mixer.is_last = True
    if description["architecture"] not in FIRST_FAMILIES:
        model.numerics += ", own layers"
    return model
