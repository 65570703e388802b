"""Read how a checkpoint sees images. One that cannot still serves text."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from minivllm.errors import ModelError
from minivllm.loader.files import read_json
from minivllm.loader.formats.safetensors_files import list_tensors
from minivllm.utils.logs import log
from minivllm.wire.messages import VisionConfig

PREPROCESSOR, PROCESSOR, TEMPLATE = VISION_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers
CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]
# A part of the name of a tensor that each family's tower has.
PATCH_WEIGHTS = ("embeddings.patch_embedding.weight", "visual.patch_embed.proj.weight")

Json = dict[str, Any]


def read_vision(folder: Path, hf: Any, tokenizer: Any) -> Json:
    """Return a manifest's fields for images, from transformers' config and tokenizer."""
    if hf.model_type not in READERS:
        return {}
    files = {name: read_json(folder / name) for name in VISION_FILES if (folder / name).exists()}
    fields: Json = {}
    if not tokenizer.chat_template and (source := files.get(TEMPLATE, {}).get("chat_template")):
        fields["chat_templates"] = {"default": str(source)}
    try:
        settings = files.get(PROCESSOR, {}).get("image_processor") or files.get(PREPROCESSOR)
        fields["vision"] = msgspec.to_builtins(_read(hf, settings, tokenizer))
    except (ModelError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        cause = str(error) if isinstance(error, ModelError) else f"{PREPROCESSOR}: {error!r}"
        log.warning("the model will take no images", cause=cause)
    return fields


def with_tower(fields: Json | None, weight_files: Sequence[Path]) -> VisionConfig | None:
    """Return the config that `read_vision` gave, unless the checkpoint was saved with no tower."""
    if not fields:
        return None
    if any(each.name.endswith(PATCH_WEIGHTS) for each in list_tensors([*map(str, weight_files)])):
        return msgspec.convert(fields, VisionConfig)
    log.warning("the model will take no images", cause="its weights have no vision tower")
    return None


def _read(hf: Any, settings: Json | None, tokenizer: Any) -> VisionConfig:
    tower = hf.vision_config
    if not isinstance(settings, dict):
        raise ModelError(f"it has no {PREPROCESSOR}")
    if hf.image_token_id not in tokenizer.added_tokens_decoder:
        raise ModelError(f"its tokenizer lacks the image token {hf.image_token_id}")
    if tower.hidden_act != "gelu_pytorch_tanh":
        raise ModelError(f"its tower has the activation {tower.hidden_act!r}")
    settings = {name: value for name, value in settings.items() if value is not None}
    if not settings.get("do_resize", True) or settings.get("do_pan_and_scan"):
        raise ModelError(f"{PREPROCESSOR} turns do_resize off or do_pan_and_scan on")
    fields = {
        "token_id": hf.image_token_id,
        "patch_size": tower.patch_size,
        "hidden_size": tower.hidden_size,
        "intermediate_size": tower.intermediate_size,
        "num_layers": tower.num_hidden_layers,
        "num_heads": tower.num_attention_heads,
        "output_size": hf.text_config.hidden_size,
    }
    config = msgspec.convert(fields | READERS[hf.model_type](hf, settings), VisionConfig)
    if config.tile_size // config.patch_size % config.merge_size or config.resample not in range(6):
        raise ModelError(f"{PREPROCESSOR} does not fit its tower")
    return config


def _colours(settings: Json, resample: int, mean: Any = 0.5, std: Any = 0.5) -> Json:
    """The arguments are the family's defaults."""
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    given = {"mean": settings.get("image_mean", mean), "std": settings.get("image_std", std)}
    if not settings.get("do_normalize", True):
        given = {"mean": 0, "std": 1}
    fields: Json = {"resample": settings.get("resample", resample)}
    for name, value in given.items():
        red, green, blue = value if isinstance(value, list) else [value] * 3
        fields[name] = [red / scale, green / scale, blue / scale]
    return fields


def _siglip(tower: Any, tile_sizes: set[int]) -> Json:
    if tile_sizes != {tower.image_size}:
        raise ModelError(f"{PREPROCESSOR} gives another size than the tower's {tower.image_size}")
    positions = (tower.image_size // tower.patch_size) ** 2
    return {"tile_size": tower.image_size, "num_positions": positions, "eps": tower.layer_norm_eps}


def _smolvlm(hf: Any, settings: Json) -> Json:
    tile = settings.get("max_image_size", {"longest_edge": 364})["longest_edge"]
    edge = settings.get("size", {"longest_edge": 4 * 364})["longest_edge"]
    fields = {"family": "smolvlm", "merge_size": hf.scale_factor, "longest_edge": edge}
    fields["split"] = settings.get("do_image_splitting", True)
    return fields | _siglip(hf.vision_config, {tile}) | _colours(settings, LANCZOS)


def _gemma3(hf: Any, settings: Json) -> Json:
    tower = hf.vision_config
    size = settings.get("size", {"height": 224, "width": 224})
    merge_size = tower.image_size // tower.patch_size // math.isqrt(hf.mm_tokens_per_image)
    fields = {"family": "gemma3", "merge_size": merge_size}
    return fields | _siglip(tower, {size["height"], size["width"]}) | _colours(settings, BILINEAR)


def _qwen(hf: Any, settings: Json) -> Json:
    tower = hf.vision_config
    size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280} | settings.get("size", {})
    return _colours(settings, BICUBIC, CLIP_MEAN, CLIP_STD) | {
        "family": "qwen",
        "min_pixels": settings.get("min_pixels", size["shortest_edge"]),
        "max_pixels": settings.get("max_pixels", size["longest_edge"]),
        "merge_size": tower.spatial_merge_size,
        "num_positions": tower.num_position_embeddings,
        "rope_theta": tower.rope_parameters["rope_theta"],
        "temporal_patch_size": tower.temporal_patch_size,
    }


# By the `model_type` of config.json.
READERS: dict[str, Callable[[Any, Json], Json]] = {
    "idefics3": _smolvlm,
    "smolvlm": _smolvlm,
    "gemma3": _gemma3,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
}
