"""What the files of Mamba-2 and of the gated delta net have in common."""

import numpy as np

from minivllm.errors import ModelError
from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.loader.formats.gguf.architectures.base import Architecture
from minivllm.loader.formats.gguf.checkpoint import Count
from minivllm.loader.formats.gguf.rows import Rows

SSM = r"ssm_(a|dt\.bias|(conv1d|norm|out)\.weight)"
SHARED_EXPERT = r"ffn_(gate|up|down)_shexp\.weight"
_SSM_NAMES = {
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "conv1d.weight": "ssm_conv1d.weight",
    "norm.weight": "ssm_norm.weight",
    "out_proj.weight": "ssm_out.weight",
}


def ssm_names(module: str, more: dict[str, str]) -> dict[str, str]:
    return {f"{module}.{name}": stored for name, stored in (_SSM_NAMES | more).items()}


def layers_with(file: Architecture, tensor: str) -> list[bool]:
    return [f"blk.{layer}.{tensor}" in file.checkpoint.tensors for layer in range(file.layers)]


def read_taps(file: Architecture, key: str) -> int:
    taps: int = file.get(key, Count)
    if taps > BLOCK_SIZE:
        raise file.checkpoint.unsupported(f"a convolution over more than {BLOCK_SIZE} tokens")
    return taps


def read_ssm_sizes(file: Architecture) -> tuple[int, int, int, int]:
    """Return the heads, the key heads, and the size of a key and of a value."""
    keys = ("time_step_rank", "group_count", "state_size", "inner_size")
    heads, key_heads, key_size, inner = (file.get(f".ssm.{key}", Count) for key in keys)
    if heads % key_heads or inner % heads:
        raise ModelError(f"{file.checkpoint.path} has unusable sizes for its recurrent layers")
    return heads, key_heads, key_size, inner // heads


def as_log_rates(rows: Rows) -> Rows:
    """The converter stores -exp(A_log), which may have underflowed to 0."""
    return rows.map(lambda rates: np.log(np.finfo(np.float32).tiny - rates))
