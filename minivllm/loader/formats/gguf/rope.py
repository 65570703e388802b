"""Work out a rope's frequencies and amplitude from a GGUF file's metadata."""

import math
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from minivllm.errors import ModelError
from minivllm.loader.formats.gguf.checkpoint import ROPE_FACTORS, Checkpoint, Count, Positive

DEFAULT_THETA = 10_000.0
Frequencies = NDArray[Any]
RopeFields = tuple[list[float], float]  # those of a `Rope`


def read_rope(checkpoint: Checkpoint, size: int, truncate: bool = True) -> RopeFields:
    """Return the rope over `size` values of each head. `truncate` is the default for YaRN."""
    kind = checkpoint.get(".rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise checkpoint.unsupported(f"the rope scaling {kind!r}")
    if checkpoint.get(".rope.scaling.attn_factor", float, 1) != 1:
        raise checkpoint.unsupported("a rope.scaling.attn_factor")
    theta = checkpoint.get(".rope.freq_base", Positive, DEFAULT_THETA)
    frequencies = plain_frequencies(theta, size)
    if ROPE_FACTORS in checkpoint.tensors:
        frequencies = frequencies / _stored_factors(checkpoint, ROPE_FACTORS, size)
    factor = checkpoint.get(".rope.scale_linear", float, 0)  # its name in older files
    factor = checkpoint.get(".rope.scaling.factor", float, factor)
    if kind == "none" or not factor > 0:
        return frequencies.tolist(), 1.0
    if kind == "linear":
        return (frequencies / factor).tolist(), 1.0
    scaled = _yarn_shares(checkpoint, theta, size, truncate)
    amplitude = 1 + 0.1 * math.log(max(factor, 1))
    amplitude = checkpoint.get(".rope.scaling.yarn_attn_factor", Positive, amplitude)
    return (frequencies * (1 - scaled + scaled / factor)).tolist(), amplitude


def yarn_length(checkpoint: Checkpoint) -> float:
    """Return the context that YaRN gives, or 0 if the file does not say."""
    if checkpoint.get(".rope.scaling.type", str, "") != "yarn":
        return 0
    factor: float = checkpoint.get(".rope.scaling.factor", float, 0)
    original: int = checkpoint.get(".rope.scaling.original_context_length", Count, 0)
    return factor * original


def read_longrope(checkpoint: Checkpoint, size: int, factors: str) -> RopeFields:
    """`factors` names the tensor: one is for the original context, and one for longer ones."""
    theta = checkpoint.get(".rope.freq_base", Positive, DEFAULT_THETA)
    frequencies = plain_frequencies(theta, size) / _stored_factors(checkpoint, factors, size)
    return frequencies.tolist(), checkpoint.get(".rope.scaling.attn_factor", Positive, 1.0)


def plain_frequencies(theta: float, size: int) -> Frequencies:
    """Each step is rounded to float32, as in training."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    return 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)


def _stored_factors(checkpoint: Checkpoint, name: str, size: int) -> Frequencies:
    """The converter stores some scalings, such as Llama 3's, as a divisor for each frequency."""
    stored = checkpoint.tensor(name)
    factors = gguf.dequantize(stored.read(), stored.kind).ravel()
    if len(factors) != size // 2 or not (factors > 0).all():
        raise ModelError(f"{checkpoint.path} has an unusable {name}")
    return factors


def _yarn_shares(checkpoint: Checkpoint, theta: float, size: int, truncate: bool) -> Frequencies:
    """Return how far each frequency is scaled: the fast ones not at all, the slow ones fully."""
    context = checkpoint.get(".context_length", Count)
    context = checkpoint.get(".rope.scaling.original_context_length", Count, context)
    fast = checkpoint.get(".rope.scaling.yarn_beta_fast", Positive, 32)
    slow = checkpoint.get(".rope.scaling.yarn_beta_slow", Positive, 1)
    # The places of the frequencies that turn so many times within the original context.
    low, high = (size / 2 * math.log(context / math.tau / turns, theta) for turns in (fast, slow))
    if checkpoint.get(".rope.scaling.yarn_truncate", bool, truncate):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    return ((np.arange(size // 2) - low) / (high - low or 0.001)).clip(0, 1)
