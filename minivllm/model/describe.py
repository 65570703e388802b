"""Let transformers read a model's config and tokenizer, since it knows their old forms."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers

from minivllm.errors import ModelError, RequestError
from minivllm.model.architectures import ARCHITECTURES
from minivllm.model.spec import DecoderSpec
from minivllm.params import SamplingParams

BUILT_IN_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}


def describe(folder: Path, tokenizer_file: Path) -> dict[str, Any]:
    """Write the tokenizer as `AutoTokenizer` builds it, and return the manifest's other fields."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        spec = ARCHITECTURES[config.model_type].read_config(config)
        _check_sizes(spec)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"config.json is not usable: {' '.join(str(error).split())}") from None
    try:
        wrapper: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer = wrapper.backend_tokenizer
    except Exception as error:
        raise ModelError(f"the tokenizer is not usable: {' '.join(str(error).split())}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.save(str(tokenizer_file), pretty=False)

    path = folder / "generation_config.json"
    generation = json.loads(path.read_text()) if path.exists() else {}
    ends: tuple[Any, ...] = (
        generation.get("eos_token_id"),
        config.eos_token_id,
        wrapper.eos_token_id,
        [],
    )
    eos = next(tokens for tokens in ends if tokens is not None)
    return {
        "decoder": asdict(spec),
        "vocab_size": spec.vocab_size,
        "context_length": spec.context_length,
        "eos_tokens": eos if isinstance(eos, list) else [eos],
        "missing_tokens": sorted(set(range(spec.vocab_size)) - set(tokenizer.get_vocab().values())),
        **_sampling_defaults(generation),
    }


def _check_sizes(spec: DecoderSpec) -> None:
    for name, value in asdict(spec).items():
        if type(value) is int and value < 1:
            raise ModelError(f"config.json is not usable: it gives {name} = {value}")
    if spec.heads % spec.kv_heads:
        raise ModelError(f"{spec.heads} heads cannot share {spec.kv_heads} KV heads evenly")


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    chosen = {key: generation[key] for key in BUILT_IN_SAMPLING if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        chosen["temperature"] = 0.0
    try:
        SamplingParams(**chosen)
    except RequestError as error:
        raise ModelError(f"generation_config.json is not usable: {error}") from None
    return BUILT_IN_SAMPLING | chosen
