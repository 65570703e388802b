"""How much memory a model's weights will take."""

from pathlib import Path

from minivllm.models.architectures import ARCHITECTURES
from minivllm.models.spec import TransformersConfig, read_spec
from minivllm.wire.messages import Manifest

BYTES_PER_WEIGHT = {"fp32": 4, "bf16": 2, "fp16": 2, "int8": 8.5 / 8, "int4": 4.5 / 8}


def weight_bytes(manifest: Manifest, precision: str) -> int:
    """About what it takes once loaded, with its draft."""
    spec = read_spec(manifest.decoder)
    if isinstance(spec, TransformersConfig):
        size: float = spec.parameters * BYTES_PER_WEIGHT.get(precision, 4)
    elif precision == "auto":
        size = sum(Path(path).stat().st_size for path in manifest.weight_files)
    else:
        attention = 2 * (spec.heads + spec.kv_heads) * spec.head_size
        mlp = (len(ARCHITECTURES[spec.architecture].mlp_in) + 1) * spec.mlp_size
        each = BYTES_PER_WEIGHT[precision]
        tables = (2 - spec.tied_embedding) * spec.vocab_size * max(each, BYTES_PER_WEIGHT["int8"])
        size = (spec.layers * (attention + mlp) * each + tables) * spec.hidden_size
    return int(size) + (weight_bytes(manifest.draft, precision) if manifest.draft else 0)
