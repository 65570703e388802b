"""What the configs of all hybrids have in common: layers that are recurrent, among attention."""

from typing import Any

from minivllm.errors import ModelError
from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.models.config import FULL, Unsupported


def read_recurrent(hf: Any, layer_type: str, taps: int) -> list[bool]:
    """Whether each layer is of the recurrent `layer_type`, whose convolution has `taps`."""
    if others := set(hf.layer_types) - {FULL, layer_type}:
        raise Unsupported(f"layers of the type {min(others)!r}")
    if taps > BLOCK_SIZE:
        raise Unsupported(f"a convolution over more than {BLOCK_SIZE} tokens")
    return [kind == layer_type for kind in hf.layer_types]


def check_heads(heads: int, key_heads: int) -> None:
    if heads % key_heads:
        raise ModelError(f"{heads} recurrent heads cannot share {key_heads} key heads evenly")
