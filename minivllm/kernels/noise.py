"""The randomness of sampling, as a function of (seed, choice, position, token).

Sampling is an exponential race (the Gumbel-max trick): every token gets an exponential waiting
time, divided by its probability, and the first to arrive is sampled. No generator has a state, so a
sample does not depend on which others were taken, where, or in what order. All backends do this.
"""

import numpy as np
from numpy.typing import NDArray

# SplitMix64's constants.
GOLDEN, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MASK = 2**64 - 1


def _mix(key: int, counter: int) -> int:
    z = (key + (counter + 1) * GOLDEN) & _MASK
    z = ((z ^ z >> 30) * MIX_1) & _MASK
    z = ((z ^ z >> 27) * MIX_2) & _MASK
    return z ^ z >> 31


def stream_key(seed: int, choice: int) -> int:
    return _mix(_mix(seed, 0), choice)


def position_key(stream: int, position: int) -> int:
    return _mix(stream, position)


def uniforms(key: int, count: int) -> NDArray[np.float64]:
    """Return a u in (0, 1) for each token id below `count`. That token waits for -log(1 - u)."""
    z = np.uint64(key) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(GOLDEN)
    z = (z ^ z >> np.uint64(30)) * np.uint64(MIX_1)
    z = (z ^ z >> np.uint64(27)) * np.uint64(MIX_2)
    return np.asarray(((z >> np.uint64(12)) + 0.5) * 2.0**-52)
