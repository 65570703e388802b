"""A sequence as the worker knows it: what it adds to a batch, and takes from the outcome."""

from collections.abc import Callable
from functools import partial

import numpy as np

from minivllm.kernels.batch import Batch, LogitsAdjustment, LogprobsRequest, pending_sample
from minivllm.kernels.interface import Outcome
from minivllm.kernels.noise import stream_key
from minivllm.wire.messages import Logprobs, ModelRunnerOutput, NewSequence, split_sequence_id
from minivllm.worker.pooler import Pooler
from minivllm.worker.sampling.grammars import Grammars
from minivllm.worker.sampling.logits_processor import LogitsProcessor, follows_tokens

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

Collector = Callable[[Outcome, ModelRunnerOutput], None]


class SequenceState:
    """The scheduler could rebuild all of this."""

    def __init__(self, new: NewSequence, grammars: Grammars, pooling: list[str]) -> None:
        self.id, self._new, how = new.id, new, new.sampling
        self.tokens = list(
            new.tokens
        )  # a sample still on the device is here as an `pending_sample`
        self.table = np.zeros(0, np.int32)
        self.failed = False
        self.follows_tokens = follows_tokens(how)
        self.processor = None
        if self.follows_tokens or how.logit_bias:
            new_matcher = grammars.new_matcher(split_sequence_id(new.id)[0]) if how.guided else None
            self.processor = LogitsProcessor(how, new.tokens[: new.prompt_length], new_matcher)
        self._pooler = Pooler(pooling, new.dimensions) if new.dimensions else None
        self._stream = stream_key(how.seed, how.choice)

    def add_decode(self, batch: Batch) -> int:
        """Returns the index of its draw."""
        batch.add_decode(self.tokens[-1], len(self.tokens) - 1, self.table)
        return self.add_sample(batch, self.adjustment())

    def add_prefill(
        self, batch: Batch, start: int, length: int
    ) -> tuple[int | None, list[Collector]]:
        """Returns the index of its draw if it has one, and what to do with its other outputs."""
        end, known = start + length, len(self.tokens)
        batch.add_prefill(self.tokens[start:end], start, self.table)
        wanted, others = range(max(start, self._new.wanted_from), end), list[Collector]()
        if self._pooler and wanted:
            others.append(partial(self._pool, batch.add_pooled(len(wanted)), end == known))
        elif (top := self._new.sampling.logprobs) is not None:
            first = batch.sample_count
            for at in range(wanted.start, min(end, known - 1)):
                batch.add_prompt_logprob(
                    batch.row_count - end + at, LogprobsRequest(top, self.tokens[at + 1])
                )
            others.append(partial(self._take_logprobs, range(first, batch.sample_count)))
        return self.add_sample(
            batch, self.adjustment()
        ) if end == known and self._new.samples else None, others

    def await_sample(self, sample: int) -> Collector:
        """The run has started. Until it is done, later runs find the token on the device."""
        self.tokens.append(pending_sample(sample))
        return partial(self.take_samples, range(sample, sample + 1), len(self.tokens) - 1)

    def adjustment(self) -> LogitsAdjustment | None:
        return self.processor.adjustment() if self.processor else None

    def add_sample(
        self, batch: Batch, adjustment: LogitsAdjustment | None, back: int = 0, scored: bool = True
    ) -> int:
        how = self._new.sampling
        sample = batch.add_sample(
            how.temperature, how.top_k, how.top_p, self._stream, how.min_p, back
        )
        if adjustment:
            batch.adjustment[sample] = adjustment
        if scored and how.logprobs is not None:
            batch.logprob_requests[sample] = LogprobsRequest(how.logprobs)
        return sample

    def take_samples(
        self, samples: range, position: int, outcome: Outcome, result: ModelRunnerOutput
    ) -> None:
        """They are its tokens from `position` on."""
        result.tokens[self.id] = tokens = outcome.tokens[samples.start : samples.stop]
        self.tokens[position : position + len(tokens)] = tokens
        if samples.start in outcome.logprobs:
            self._take_logprobs(samples, outcome, result)

    def _take_logprobs(self, samples: range, outcome: Outcome, result: ModelRunnerOutput) -> None:
        for sample in samples:
            result.logprobs.setdefault(self.id, []).append(_finite(outcome.logprobs[sample]))

    def _pool(self, rows: slice, last: bool, outcome: Outcome, result: ModelRunnerOutput) -> None:
        assert self._pooler and outcome.hidden is not None
        self._pooler.add(outcome.hidden[rows])
        if last:
            result.embeddings[self.id] = self._pooler.embedding()


def _finite(score: Logprobs) -> Logprobs:
    own, *top = (v if v > LOWEST_LOGPROB else LOWEST_LOGPROB for v in (score[0], *score[2]))
    return own, score[1], top
