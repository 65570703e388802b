"""One sequence's penalties, biases and grammar, kept up to date with its tokens."""

import copy

import numpy as np
from numpy.typing import NDArray

from minivllm.kernels.batch import LogitsAdjustment
from minivllm.wire.messages import Sampling
from minivllm.worker.sampling.grammars import GrammarMatcher


def follows_tokens(how: Sampling) -> bool:
    """Whether a draw depends on the token before it in more than the model's logits."""
    penalized = how.presence_penalty or how.frequency_penalty or how.repetition_penalty != 1
    return bool(how.guided or penalized)


class LogitsProcessor:
    """Its state is a function of the tokens alone, so a preempted sequence rebuilds it exactly."""

    def __init__(self, how: Sampling, prompt: list[int], matcher: GrammarMatcher | None) -> None:
        self._how, self._matcher = how, matcher
        self._seen = len(prompt)
        self._mask: NDArray[np.int32] | None = None
        repeated = dict.fromkeys(prompt if how.repetition_penalty != 1 else (), 0.0)
        biases = repeated | dict(how.logit_bias)
        self._place = {token: place for place, token in enumerate(biases)}
        self._tokens = np.array(list(biases), np.int32)
        self._biases = np.array(list(biases.values()), np.float32)
        self._counts = np.zeros(len(biases), np.float32)  # in the reply
        self._in_prompt = len(repeated)  # those tokens come first

    def follow(self, tokens: list[int]) -> None:
        """Catch up with the sequence. Raises `RequestError` if its grammar cannot go on."""
        self.take(tokens[self._seen :])

    def take(self, new: list[int]) -> None:
        self._seen += len(new)
        if self._matcher and (new or self._mask is None):
            self._mask = self._matcher.mask_after(new)
        for token in new:
            if token not in self._place:
                self._add(token)
            self._counts[self._place[token]] += 1

    def copy(self) -> "LogitsProcessor":
        other = copy.copy(self)
        other._matcher = self._matcher and self._matcher.copy()
        other._place, other._counts = dict(self._place), self._counts.copy()
        return other

    def adjustment(self) -> LogitsAdjustment:
        how, used = self._how, self._counts > 0
        shifts = self._biases - how.frequency_penalty * self._counts - how.presence_penalty * used
        used[: self._in_prompt] = True
        penalties = np.where(used, how.repetition_penalty, 1).astype(np.float32)
        return LogitsAdjustment(self._tokens, penalties, shifts.astype(np.float32), self._mask)

    def _add(self, token: int) -> None:
        self._place[token] = len(self._tokens)
        self._tokens = np.append(self._tokens, np.int32(token))
        self._biases = np.append(self._biases, np.float32(0))
        self._counts = np.append(self._counts, np.float32(0))
