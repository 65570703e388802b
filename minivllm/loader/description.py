"""The fields of a manifest that every format works out in the same way."""

import hashlib
from typing import Any

from minivllm.api.params import SamplingParams
from minivllm.errors import ModelError, RequestError

BUILT_IN_SAMPLING = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}


def model_fields(
    decoder: dict[str, Any], vocabulary: dict[str, int], yarn_length: float
) -> dict[str, Any]:
    """Makers say to turn YaRN on by its factor alone, so the stated length may be the old one."""
    return {
        "decoder": decoder,
        "vocab_size": decoder["vocab_size"],
        "context_length": max(decoder["max_position_embeddings"], int(yarn_length)),
        "missing_tokens": sorted(set(range(decoder["vocab_size"])) - set(vocabulary.values())),
        "vocabulary_digest": hashlib.sha256(repr(sorted(vocabulary.items())).encode()).hexdigest(),
    }


def sampling_defaults(generation: dict[str, Any], source: str) -> dict[str, Any]:
    """`generation` has the keys of a generation_config.json, and `source` names it in an error."""
    chosen = {key: generation[key] for key in BUILT_IN_SAMPLING if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        chosen["temperature"] = 0.0
    try:
        checked = SamplingParams(**chosen)
    except RequestError as error:
        raise ModelError(f"{source} is not usable: {error}") from None
    return BUILT_IN_SAMPLING | checked.model_dump(include=set(chosen))
