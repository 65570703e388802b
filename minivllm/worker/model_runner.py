"""Run a worker's steps, and go on in smaller parts when one runs out of memory."""

import contextlib
import time
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from minivllm.errors import RequestError
from minivllm.kernels.interface import MAX_RUNS, Backend, Run
from minivllm.utils.logs import log
from minivllm.wire.messages import (
    Manifest,
    ModelRunnerOutput,
    Prefill,
    RequestFailed,
    SchedulerOutput,
    split_sequence_id,
)
from minivllm.worker.loading import LoadedModel
from minivllm.worker.sampling.grammars import Grammars
from minivllm.worker.sequence_state import Collector, SequenceState
from minivllm.worker.speculation.proposal import DraftProposal, Proposer

Proposals = dict[str, DraftProposal]  # by job
NO_MEMORY = "the worker ran out of memory, even with this request alone"


@dataclass(frozen=True)
class PendingStep:
    """A run that has started, and what to do with its outcome."""

    run: Run
    collectors: list[Collector]


class ModelRunner:
    def __init__(
        self,
        name: str,
        loaded: LoadedModel,
        backend: Backend,
        grammars: Grammars,
        model: Manifest,
        proposer: Proposer | None,
    ) -> None:
        self.blocks_used = 0  # no later block has been touched
        self.progress = 0  # rises with the host's work on a step, as the runner's does with its own
        self._name, self._loaded, self._backend = name, loaded, backend
        self._grammars, self._model, self._proposer = grammars, model, proposer
        self._drafted = False  # in the last step, so that its sequences' lengths are open
        self._sequences: dict[str, SequenceState] = {}
        self._pending: deque[tuple[PendingStep, ModelRunnerOutput]] = deque()
        self._results: list[ModelRunnerOutput] = []

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def note_use(self, blocks: list[int]) -> None:
        self.blocks_used = max(self.blocks_used, max(blocks, default=-1) + 1)

    def start(self, step: SchedulerOutput) -> None:
        """On a GPU this returns while the step, and perhaps the one before it, is still running."""
        self.collect(leave=0 if self._drafted or step.max_drafts else MAX_RUNS - 1)
        self._update(step)
        result = ModelRunnerOutput(self._name, step.number)
        self._update_processors(step, result)
        decodes = [request for request in step.decodes if not self._sequences[request].failed]
        prefills = self._not_failed(step.prefills)
        proposals = self._propose(step, result)
        self._drafted = bool(proposals)
        if pending := self._attempt(prefills, decodes, proposals, result):
            self._pending.append((pending, result))
            return
        self.collect()
        lasts = [Prefill(name, len(self._sequences[name].tokens) - 1, 1) for name in decodes]
        self._run_in_parts(lasts + prefills, result)
        self._results.append(result)

    def take_results(self, wait: bool = False) -> list[ModelRunnerOutput]:
        """Those of the steps that have ended. With `wait`, the oldest step is waited for."""
        self.collect(leave=max(0, len(self._pending) - wait))
        results, self._results = self._results, []
        return results

    def run_decode(self, decodes: list[str], proposals: Proposals) -> PendingStep:
        """New tokens for each sequence, from its last token and its cached keys and values."""
        return self._run(*self._add_decodes(decodes, proposals))

    def run_prefill(
        self, prefills: list[Prefill], decodes: list[str], proposals: Proposals
    ) -> PendingStep:
        """Chunks of prompts. Decodes ride in the same pass, which reads the weights only once."""
        samples, collectors = self._add_decodes(decodes, proposals)
        for chunk in prefills:
            sample, others = self._sequences[chunk.id].add_prefill(
                self._loaded.batch, chunk.start, chunk.length
            )
            collectors += others
            if sample is not None:
                samples[chunk.id] = sample
        return self._run(samples, collectors)

    def _update_processors(self, step: SchedulerOutput, result: ModelRunnerOutput) -> None:
        """Penalties and grammars need the last sample on the host, so a GPU does wait for these."""
        for job in [*step.decodes, *[chunk.id for chunk in step.prefills]]:
            sequence = self._sequences[job]
            if sequence.follows_tokens and sequence.processor and not sequence.failed:
                self.collect()
                self.progress += 1
                try:
                    sequence.processor.follow(sequence.tokens)
                except RequestError as error:
                    self._fail(job, error, result)

    def _propose(self, step: SchedulerOutput, result: ModelRunnerOutput) -> Proposals:
        """Those that have found candidates."""
        if not (self._proposer and step.max_drafts):
            return {}
        began, ends = time.perf_counter(), self._model.eos_tokens
        asked = ((self._sequences[job], room) for job, room in step.max_drafts.items())
        proposals = [
            DraftProposal(sequence, room, ends) for sequence, room in asked if not sequence.failed
        ]
        with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
            self._proposer.propose(proposals)
        result.draft_seconds = time.perf_counter() - began
        return {proposal.sequence.id: proposal for proposal in proposals if proposal.tokens}

    def _fail(self, job: str, error: RequestError, result: ModelRunnerOutput) -> None:
        self._sequences[job].failed = True
        result.failed[job] = RequestFailed.because(split_sequence_id(job)[0], error)

    def _attempt(
        self,
        prefills: list[Prefill],
        decodes: list[str],
        proposals: Proposals,
        result: ModelRunnerOutput,
    ) -> PendingStep | None:
        """None if memory ran out, or if nothing is left to do."""
        if not (prefills or decodes):
            return None
        self._loaded.batch.clear()
        with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
            if prefills:
                return self.run_prefill(prefills, decodes, proposals)
            return self.run_decode(decodes, proposals)
        result.short_of_memory = True
        log.warning("out of memory in a step", rows=self._loaded.batch.row_count)
        self._backend.release_memory()  # only now has the error let go of the step's tensors
        return None

    def _run_in_parts(self, chunks: list[Prefill], result: ModelRunnerOutput) -> None:
        """Try again, then in halves. A request fails only if one token of it cannot run alone."""
        chunks = self._not_failed(chunks)
        if pending := self._attempt(chunks, [], {}, result):
            _record(pending, result)
        elif sum(chunk.length for chunk in chunks) > 1:
            for half in _halves(chunks):
                self._run_in_parts(half, result)
        elif chunks:
            self._fail(chunks[0].id, RequestError(NO_MEMORY, "out_of_memory", status=503), result)

    def _not_failed(self, chunks: list[Prefill]) -> list[Prefill]:
        return [chunk for chunk in chunks if not self._sequences[chunk.id].failed]

    def _add_decodes(
        self, decodes: list[str], proposals: Proposals
    ) -> tuple[dict[str, int], list[Collector]]:
        batch, plain = self._loaded.batch, [job for job in decodes if job not in proposals]
        samples = {job: self._sequences[job].add_decode(batch) for job in plain}
        return samples, [proposal.add_to(batch) for proposal in proposals.values()]

    def _run(self, samples: dict[str, int], collectors: list[Collector]) -> PendingStep:
        run = self._loaded.runner.start()
        awaited = [self._sequences[job].await_sample(sample) for job, sample in samples.items()]
        return PendingStep(run, collectors + awaited)

    def collect(self, leave: int = 0) -> None:
        """Finish the flights that are over, and wait for others until `leave` are left."""
        while len(self._pending) > leave or (self._pending and self._pending[0][0].run.done()):
            pending, result = self._pending.popleft()
            _record(pending, result)
            self._results.append(result)

    def _update(self, step: SchedulerOutput) -> None:
        for request in step.forget:
            del self._sequences[request]
        for new in step.new:
            self._sequences[new.id] = SequenceState(new, self._grammars, self._model.pooling)
        for request, blocks in step.blocks.items():
            sequence = self._sequences[request]
            sequence.table = np.concatenate([sequence.table, blocks], dtype=np.int32)
            self.note_use(blocks)


def _record(pending: PendingStep, result: ModelRunnerOutput) -> None:
    outcome = pending.run.wait()
    for collect in pending.collectors:
        collect(outcome, result)
    result.padding += outcome.padding
    result.seconds += outcome.seconds
    result.sampled_at = time.time()


def _halves(chunks: list[Prefill]) -> tuple[list[Prefill], list[Prefill]]:
    if len(chunks) > 1:
        return chunks[: len(chunks) // 2], chunks[len(chunks) // 2 :]
    whole, half = chunks[0], chunks[0].length // 2
    rest = Prefill(whole.id, whole.start + half, whole.length - half)
    return [Prefill(whole.id, whole.start, half)], [rest]
