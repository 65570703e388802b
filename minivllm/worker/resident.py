"""A sequence as the worker knows it: what it adds to a batch, and takes from the outcome."""

from collections.abc import Callable
from functools import partial

import numpy as np

from minivllm.kernels.batch import Batch, Scoring, Steering, earlier_draw
from minivllm.kernels.interface import Outcome
from minivllm.kernels.noise import stream_key
from minivllm.wire.messages import NewSequence, StepResult
from minivllm.wire.parts import Score, request_of
from minivllm.worker.grammars import Grammars
from minivllm.worker.pooler import Pooler
from minivllm.worker.steerer import Steerer, follows_tokens

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

Collect = Callable[[Outcome, StepResult], None]


class Resident:
    """The scheduler could rebuild all of this."""

    def __init__(self, new: NewSequence, grammars: Grammars, pooling: list[str]) -> None:
        self.id, self._new, how = new.id, new, new.sampling
        self.tokens = list(new.tokens)  # a sample still on the device is here as an `earlier_draw`
        self.table = np.zeros(0, np.int32)
        self.failed = False
        self.follows_tokens = follows_tokens(how)
        self.steerer = None
        if self.follows_tokens or how.logit_bias:
            guide = grammars.guide(request_of(new.id)[0]) if how.guided else None
            self.steerer = Steerer(how, new.tokens[: new.prompt_length], guide)
        self._pooler = Pooler(pooling, new.dimensions) if new.dimensions else None
        self._stream = stream_key(how.seed, how.choice)

    def add_decode(self, batch: Batch) -> int:
        """Returns the index of its draw."""
        batch.add_decode(self.tokens[-1], len(self.tokens) - 1, self.table)
        return self.add_draw(batch, self.steering())

    def add_prefill(
        self, batch: Batch, start: int, length: int
    ) -> tuple[int | None, list[Collect]]:
        """Returns the index of its draw if it has one, and what to do with its other outputs."""
        end, known = start + length, len(self.tokens)
        batch.add_prefill(self.tokens[start:end], start, self.table)
        wanted, others = range(max(start, self._new.wanted_from), end), list[Collect]()
        if self._pooler and wanted:
            others.append(partial(self._pool, batch.add_pooled(len(wanted)), end == known))
        elif (top := self._new.sampling.logprobs) is not None:
            first = batch.draw_count
            for at in range(wanted.start, min(end, known - 1)):
                batch.add_score(batch.row_count - end + at, Scoring(top, self.tokens[at + 1]))
            others.append(partial(self._take_scores, range(first, batch.draw_count)))
        return self.add_draw(
            batch, self.steering()
        ) if end == known and self._new.draws else None, others

    def await_draw(self, draw: int) -> Collect:
        """The run has started. Until it is done, later runs find the token on the device."""
        self.tokens.append(earlier_draw(draw))
        return partial(self.take_draws, range(draw, draw + 1), len(self.tokens) - 1)

    def steering(self) -> Steering | None:
        return self.steerer.steering() if self.steerer else None

    def add_draw(
        self, batch: Batch, steering: Steering | None, back: int = 0, scored: bool = True
    ) -> int:
        how = self._new.sampling
        draw = batch.add_draw(how.temperature, how.top_k, how.top_p, self._stream, how.min_p, back)
        if steering:
            batch.steering[draw] = steering
        if scored and how.logprobs is not None:
            batch.scoring[draw] = Scoring(how.logprobs)
        return draw

    def take_draws(self, draws: range, position: int, outcome: Outcome, result: StepResult) -> None:
        """They are its tokens from `position` on."""
        result.tokens[self.id] = tokens = outcome.tokens[draws.start : draws.stop]
        self.tokens[position : position + len(tokens)] = tokens
        if draws.start in outcome.scores:
            self._take_scores(draws, outcome, result)

    def _take_scores(self, draws: range, outcome: Outcome, result: StepResult) -> None:
        for draw in draws:
            result.scores.setdefault(self.id, []).append(_finite(outcome.scores[draw]))

    def _pool(self, rows: slice, last: bool, outcome: Outcome, result: StepResult) -> None:
        assert self._pooler and outcome.hidden is not None
        self._pooler.add(outcome.hidden[rows])
        if last:
            result.embeddings[self.id] = self._pooler.embedding()


def _finite(score: Score) -> Score:
    own, *top = (v if v > LOWEST_LOGPROB else LOWEST_LOGPROB for v in (score[0], *score[2]))
    return own, score[1], top
