"""One sequence's penalties, biases and grammar, kept up to date with its tokens."""

import copy
from collections import deque

import numpy as np
from numpy.typing import NDArray

from minivllm.kernels.batch import LogitsAdjustment, PendingToken, pending_sample
from minivllm.wire.messages import Sampling
from minivllm.worker.sampling.grammars import FixedMask, GrammarMatcher

Matcher = GrammarMatcher | FixedMask | None


def needs_tokens(params: Sampling) -> bool:
    """Whether a penalty or a grammar makes each sample depend on the tokens before it."""
    penalized = params.presence_penalty or params.frequency_penalty
    return bool(params.guided or penalized or params.repetition_penalty != 1)


class LogitsProcessor:
    """Adjusts logits as a function of the tokens alone, so preemption changes nothing."""

    def __init__(self, params: Sampling, prompt: list[int], matcher: Matcher) -> None:
        self._params = params
        self._matcher = matcher
        self._num_seen = len(prompt)
        self._mask = matcher.mask if isinstance(matcher, FixedMask) else None
        self._recent = deque(prompt, max(0, params.repeat_last_n))
        in_prompt = dict.fromkeys(prompt if params.repetition_penalty != 1 else (), 0.0)
        biases = in_prompt | dict(params.logit_bias)
        self._index = {token: index for index, token in enumerate(biases)}  # into the next three
        self._tokens = np.array(list(biases), np.int32)
        self._biases = np.array(list(biases.values()), np.float32)
        self._counts = np.zeros(len(biases), np.float32)  # in the reply
        self._num_in_prompt = len(in_prompt)  # those tokens come first
        self._pending: int | None = None  # the sample that its last token is, while on the device

    def update(self, tokens: list[int]) -> None:
        """Catch up with all of a sequence's tokens. Raises `RequestError` if its grammar fails."""
        self._pending = pending_sample(tokens[-1]) if tokens[-1] < 0 else None
        self.append(tokens[self._num_seen : len(tokens) - (tokens[-1] < 0)])

    def append(self, new: list[int]) -> None:
        self._num_seen += len(new)
        self._recent += new
        if self._matcher and (new or self._mask is None):
            self._mask = self._matcher.mask_after(new)
        for token in new:
            if token not in self._index:
                self._index[token] = len(self._tokens)
                self._tokens = np.append(self._tokens, np.int32(token))
                self._biases = np.append(self._biases, np.float32(0))
                self._counts = np.append(self._counts, np.float32(0))
            self._counts[self._index[token]] += 1

    def copy(self) -> "LogitsProcessor":
        other = copy.copy(self)
        other._matcher = self._matcher and self._matcher.copy()
        other._index = dict(self._index)
        other._counts = self._counts.copy()
        other._recent = self._recent.copy()
        return other

    def adjustment(self) -> LogitsAdjustment:
        params, pending = self._params, None
        seen = self._counts > 0
        seen[: self._num_in_prompt] = True
        recent = self._recent
        if self._pending is not None:
            counts, biases = (
                np.append(each, np.float32(0)) for each in (self._counts, self._biases)
            )
            penalty = params.repetition_penalty if params.repeat_last_n else 1
            pending = PendingToken(self._pending, penalty, self._shifts(biases, counts + 1))
            recent = deque(recent, max(0, params.repeat_last_n - 1))  # it takes a place there
        if params.repeat_last_n >= 0:
            seen = np.isin(self._tokens, recent)
        penalties = np.where(seen, params.repetition_penalty, 1).astype(np.float32)
        shifts = self._shifts(self._biases, self._counts)
        return LogitsAdjustment(self._tokens, penalties, shifts, self._mask, pending)

    def _shifts(
        self, biases: NDArray[np.float32], counts: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        shifts = biases - self._params.frequency_penalty * counts
        return np.asarray(shifts - self._params.presence_penalty * (counts > 0), np.float32)
