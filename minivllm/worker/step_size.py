"""How much a worker's step takes on, unless the settings say."""

from typing import NamedTuple

from minivllm.kernels.interface import Backend
from minivllm.wire.messages import BatchLimits, Manifest

# An encoder has no stream to hold up, but another model's steps may wait for the cores. So its
# step is sized by its work: about this many multiplications, which take two cores 40 ms.
ENCODER_STEP_WORK = 5.5e9
ENCODER_TOKENS = range(128, 513)  # a CPU gains nothing from more
ENCODER_SEQUENCES = 128


class StepSizes(NamedTuple):
    sequences: int
    tokens: int
    overshoot: int  # by which one chunk may pass `tokens`, to finish tokens that see each other

    def within(self, limits: BatchLimits) -> tuple[int, int]:
        """Return the most sequences and tokens of a step."""
        sequences = limits.max_batch_size or self.sequences
        return sequences, limits.max_batch_tokens or max(self.tokens, sequences)


def step_sizes(model: Manifest, backend: Backend, max_length: int) -> StepSizes:
    if not model.pooler.bidirectional:
        overshoot = model.vision.whole_tokens if model.vision else 0
        return StepSizes(backend.max_batch_size, backend.max_batch_tokens, overshoot)
    size, inner = model.decoder["hidden_size"], model.decoder["intermediate_size"]
    work = model.decoder["num_hidden_layers"] * size * (4 * size + 2 * inner)  # for a token
    tokens = min(max(int(ENCODER_STEP_WORK / work), ENCODER_TOKENS[0]), ENCODER_TOKENS[-1])
    sequences = max(backend.max_batch_size, ENCODER_SEQUENCES)
    return StepSizes(sequences, max(backend.max_batch_tokens, tokens), max_length)
