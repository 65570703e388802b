"""A sequence as the worker knows it: what it adds to a batch, and takes from the outcome."""

from collections.abc import Callable, Sequence
from functools import partial

from minivllm.errors import RequestError, not_finite
from minivllm.kernels.batch import Batch, LogitsAdjustment, LogprobsRequest, pending_sample
from minivllm.kernels.interface import Outcome
from minivllm.kernels.noise import stream_key
from minivllm.models.heads import Heads
from minivllm.wire import messages as m
from minivllm.worker.block_tables import BlockTables
from minivllm.worker.images import SequenceImages
from minivllm.worker.pooler import Pooler
from minivllm.worker.sampling.grammars import Grammars
from minivllm.worker.sampling.logits_processor import LogitsProcessor, Matcher, needs_tokens

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

Collector = Callable[[Outcome, m.ModelRunnerOutput], None]  # copies one sequence's results over


class SequenceState:
    """A worker's state for one sequence. The scheduler can rebuild all of it on another worker."""

    def __init__(
        self,
        new: m.NewSequence,
        grammars: Grammars,
        heads: Heads,
        groups: Sequence[int] = (0,),
    ) -> None:
        self.id = new.id
        self.tokens = list(new.tokens)  # a sample still on the device is a `pending_sample`
        self.tables = BlockTables(groups)
        self.failed = False
        self.needs_tokens = needs_tokens(new.sampling)
        self.guided = bool(new.sampling.guided)
        self.processor = None
        self.images: SequenceImages | None = None
        self.adapter_slot = 0
        self._new = new
        self._prefilled = 0
        self._request_id = m.split_sequence_id(new.id)[0]
        self._pooler = Pooler(heads, new) if new.dimensions else None
        self._noise_key = stream_key(new.sampling.seed, new.sampling.choice)
        allowed = new.sampling.allowed_token_ids
        if self.needs_tokens or new.sampling.logit_bias or allowed:
            matcher: Matcher = grammars.allowing(allowed) if allowed else None
            if self.guided:
                matcher = grammars.new_matcher(self._request_id)
            self.processor = LogitsProcessor(new.sampling, new.tokens[: new.prompt_length], matcher)

    def add_decode(self, batch: Batch) -> int:
        """Add the last token to the batch, and return the index of its sample."""
        batch.add_decode(self.tokens[-1], len(self.tokens) - 1, self.tables.by_pool)
        self.mark_reply_rows(batch)
        return self.add_sample(batch, self.adjustment())

    def mark_reply_rows(self, batch: Batch) -> None:
        """Give the rows just added, which follow the prompt, their adapter and rope positions."""
        if self.adapter_slot:
            batch.set_adapter(self.adapter_slot)
        if self.images:
            self.images.follow(batch)

    def add_prefill(self, batch: Batch, start: int, length: int) -> list[Collector]:
        """Add a chunk to the batch, and return the collector of its pooling or prompt logprobs."""
        end = self._prefilled = start + length
        batch.add_prefill(self.tokens[start:end], start, self.tables.by_pool)
        if self.adapter_slot:
            batch.set_adapter(self.adapter_slot)
        if self.images:
            self.images.add_to(batch, start, end)
        if self._pooler:
            return self._pooler.add_chunk(batch, start, end)
        wanted = range(max(start, self._new.output_start), end)
        if (top := self._new.sampling.logprobs) is None:
            return []
        first = batch.sample_count
        for position in range(wanted.start, min(end, len(self.tokens) - 1)):
            row = batch.row_count - end + position
            batch.add_prompt_logprob(row, LogprobsRequest(top, self.tokens[position + 1]))
        return [partial(self._take_logprobs, range(first, batch.sample_count))]

    def samples_after(self, chunk: m.Prefill) -> bool:
        return self._new.samples and chunk.start + chunk.length == len(self.tokens)

    def adjustment(self) -> LogitsAdjustment | None:
        if self.processor and self.needs_tokens:
            self.processor.update(self.tokens)
        return self.processor.adjustment() if self.processor else None

    def add_sample(
        self, batch: Batch, adjustment: LogitsAdjustment | None, back: int = 0, draft: bool = False
    ) -> int:
        """Sample from the batch's last row, or one `back` from it. A `draft` needs no logprobs."""
        params = self._new.sampling
        index = batch.add_sample(
            params.temperature, params.top_k, params.top_p, self._noise_key, params.min_p, back
        )
        if adjustment:
            batch.adjustments[index] = adjustment
        if params.logprobs is not None and not draft:
            batch.logprob_requests[index] = LogprobsRequest(params.logprobs)
        return index

    def await_sample(self, index: int) -> Collector:
        """Append a placeholder, by which later runs find the sampled token on the device."""
        self.tokens.append(pending_sample(index))
        return partial(self.take_samples, range(index, index + 1), len(self.tokens) - 1)

    def take_samples(
        self, samples: range, position: int, outcome: Outcome, output: m.ModelRunnerOutput
    ) -> None:
        """Store these samples of the outcome as the sequence's tokens from `position` on."""
        output.tokens[self.id] = tokens = outcome.tokens[samples.start : samples.stop]
        self.tokens[position : position + len(tokens)] = tokens
        self._check_finite(samples, outcome, output)
        if samples.start in outcome.logprobs:
            self._take_logprobs(samples, outcome, output)

    def computed(self) -> m.Computed | None:
        """Describe what its blocks hold. Not for a snapshot's prompts, which lack their salt."""
        new = self._new
        if self.failed or not new.samples:
            return None
        tokens = self.tokens[: -1 if len(self.tokens) > len(new.tokens) else self._prefilled]
        return m.Computed(
            tokens, self.tables.full.tolist(), new.cache_salt, new.adapter, new.images
        )

    def fail(self, error: RequestError, output: m.ModelRunnerOutput) -> None:
        self.failed = True
        output.failed[self.id] = m.RequestFailed.from_error(self._request_id, error)

    def _check_finite(self, samples: range, outcome: Outcome, output: m.ModelRunnerOutput) -> None:
        if not outcome.not_finite.isdisjoint(samples):
            self.fail(not_finite(), output)

    def _take_logprobs(self, samples: range, outcome: Outcome, output: m.ModelRunnerOutput) -> None:
        self._check_finite(samples, outcome, output)
        for index in samples:
            logprob, top_tokens, top = outcome.logprobs[index]
            logprob, *top = (v if v > LOWEST_LOGPROB else LOWEST_LOGPROB for v in (logprob, *top))
            output.logprobs.setdefault(self.id, []).append((logprob, top_tokens, top))
