"""One sequence's candidates for one step."""

from collections.abc import Collection
from functools import partial
from typing import Protocol

from minivllm.errors import RequestError
from minivllm.kernels.batch import Batch
from minivllm.kernels.interface import Outcome
from minivllm.wire.messages import StepResult
from minivllm.worker.resident import Collect, Resident


class Guess:
    def __init__(self, sequence: Resident, room: int, end_tokens: Collection[int]) -> None:
        self.sequence, self.room, self._end_tokens = sequence, room, end_tokens
        self.tokens: list[int] = []
        self._steerer = sequence.steerer
        self.steerings = [sequence.steering()]  # for the draw before each candidate, and the last

    def offer(self, token: int) -> bool:
        """Add a candidate, unless nothing could follow it. Returns whether to offer another."""
        steering = self.steerings[-1]
        if token in self._end_tokens or (steering and not steering.allows(token)):
            return False
        if self._steerer and self.sequence.follows_tokens:
            self._steerer = self._steerer if self.tokens else self._steerer.copy()
            try:
                self._steerer.take([token])
            except RequestError:  # if it is the right token, the sequence will meet this itself
                return False
            steering = self._steerer.steering()
        self.tokens.append(token)
        self.steerings.append(steering)
        return len(self.tokens) < self.room

    def add_to(self, batch: Batch) -> Collect:
        known, first = self.sequence.tokens, batch.draw_count
        batch.add_prefill([known[-1], *self.tokens], len(known) - 1, self.sequence.table)
        for index, steering in enumerate(self.steerings):
            self.sequence.add_draw(batch, steering, back=len(self.tokens) - index)
        return partial(self._verify, first)

    def _verify(self, first: int, outcome: Outcome, result: StepResult) -> None:
        """From the first wrong candidate on, later steps write over the keys and values."""
        pairs = enumerate(zip(self.tokens, outcome.tokens[first:], strict=False))
        right = next((at for at, (ours, drawn) in pairs if ours != drawn), len(self.tokens))
        result.guessed[self.sequence.id] = len(self.tokens)
        self.sequence.take_draws(
            range(first, first + right + 1), len(self.sequence.tokens), outcome, result
        )


class Guesser(Protocol):
    def propose(self, guesses: list[Guess]) -> None:
        """Offer each some candidates, or none."""

    def forget(self, blocks: list[int]) -> None:
        """These blocks have lost what they held."""
