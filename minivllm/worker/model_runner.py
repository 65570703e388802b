"""Run a worker's steps, and go on in smaller parts when one runs out of memory."""

import contextlib
import itertools
import time
from collections import Counter, deque
from dataclasses import dataclass

import torch

from minivllm.errors import RequestError
from minivllm.kernels import device_memory
from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.interface import MAX_RUNS, Backend, Run
from minivllm.utils.logs import log
from minivllm.wire import messages as m
from minivllm.worker.adapters import Adapters
from minivllm.worker.image_encoder import Embeddings
from minivllm.worker.images import SequenceImages
from minivllm.worker.loading import LoadedModel
from minivllm.worker.sampling.grammars import Grammars
from minivllm.worker.sequence_state import Collector, SequenceState
from minivllm.worker.speculation.proposal import DraftProposal, Proposer

Proposals = dict[str, DraftProposal]  # by sequence id
NO_MEMORY = "the worker ran out of memory, even with this request alone"


@dataclass(frozen=True)
class PendingStep:
    """A forward pass that has started, and the callbacks that will read its outcome."""

    run: Run
    collectors: list[Collector]

    def collect(self, output: m.ModelRunnerOutput) -> None:
        outcome = self.run.wait()
        for collector in self.collectors:
            collector(outcome, output)
        output.padding += outcome.padding
        output.seconds += outcome.seconds
        output.sampled_at = time.time()


@dataclass(eq=False)
class ModelRunner:
    name: str  # the worker's
    loaded: LoadedModel
    backend: Backend
    grammars: Grammars
    manifest: m.Manifest
    proposer: Proposer | None
    images: Embeddings  # the scheduler sees to it that a step's are here
    adapters: Adapters

    def __post_init__(self) -> None:
        self.blocks_used = Counter[int]()  # by cache group: no id from this one on has been touched
        self.progress = 0  # counts the host's work on steps, for the heartbeat
        self.pending: deque[tuple[PendingStep, m.ModelRunnerOutput]] = deque()
        self.results: list[m.Message] = []  # for the scheduler; the worker adds its own answers
        self._drafted = False  # in the last step, so its sequences' lengths are not yet known
        self._sequences: dict[str, SequenceState] = {}

    def mark_used(self, group: int, block: int) -> None:
        self.blocks_used[group] = max(self.blocks_used[group], block + 1)

    def execute_model(self, step: m.SchedulerOutput) -> None:
        """Start a step. On a GPU this returns while it, and perhaps the one before, still runs."""
        self.collect(leave=0 if self._drafted or step.max_drafts else MAX_RUNS - 1)
        output = m.ModelRunnerOutput(self.name, step.number)
        self._update_states(step, output)
        self._advance_grammars(step, output)
        decodes = [each for each in step.decodes if not self._sequences[each].failed]
        prefills = self._not_failed(step.prefills)
        proposals = self._propose(step, output)
        self._drafted = bool(proposals)
        if pending := self._try_run(prefills, decodes, proposals, output):
            self.pending.append((pending, output))
            return
        self.collect()
        chunks = [m.Prefill(each, len(self._sequences[each].tokens) - 1, 1) for each in decodes]
        self._run_in_parts(chunks + prefills, output)
        self.results.append(output)

    def forget_all(self) -> list[m.Computed]:
        """Drop every sequence and result, and return what the sequences had computed."""
        self.collect()
        sequences, self._sequences = self._sequences, {}
        self.results.clear()
        return list(filter(None, (each.computed() for each in sequences.values())))

    def collect(self, leave: int = 0) -> None:
        """Collect the pending steps that are done, and wait for others until `leave` are left."""
        while len(self.pending) > leave or (self.pending and self.pending[0][0].run.done()):
            pending, output = self.pending.popleft()
            pending.collect(output)
            self.results.append(output)

    def take_results(self, wait: bool = False) -> list[m.Message]:
        """Return the messages for the scheduler. With `wait`, wait for the oldest step first."""
        self.collect(leave=max(0, len(self.pending) - wait))
        results, self.results = self.results, []
        return results

    def run_decode(self, decodes: list[str], proposals: Proposals) -> PendingStep:
        """Sample each sequence's next token, from its last token and its cached keys and values."""
        return self._run(*self._add_decodes(decodes, proposals))

    def run_prefill(
        self, prefills: list[m.Prefill], decodes: list[str], proposals: Proposals
    ) -> PendingStep:
        """Run chunks of prompts. Decodes share the pass, which so reads the weights only once."""
        samples, collectors = self._add_decodes(decodes, proposals)
        for chunk in prefills:
            sequence = self._sequences[chunk.id]
            collectors += sequence.add_prefill(self.loaded.batch, chunk.start, chunk.length)
            if sequence.samples_after(chunk):
                samples[chunk.id] = sequence.add_sample(self.loaded.batch, sequence.adjustment())
        return self._run(samples, collectors)

    def _add_decodes(
        self, decodes: list[str], proposals: Proposals
    ) -> tuple[dict[str, int], list[Collector]]:
        """Return each plain decode's index in the batch's samples, and the drafts' collectors."""
        batch = self.loaded.batch
        plain = [each for each in decodes if each not in proposals]
        samples = {each: self._sequences[each].add_decode(batch) for each in plain}
        return samples, [proposal.add_to(batch) for proposal in proposals.values()]

    def _run(self, samples: dict[str, int], collectors: list[Collector]) -> PendingStep:
        run = self.loaded.runner.start()
        awaited = [self._sequences[each].await_sample(index) for each, index in samples.items()]
        return PendingStep(run, collectors + awaited)

    def _update_states(self, step: m.SchedulerOutput, output: m.ModelRunnerOutput) -> None:
        for sequence_id in step.forget:
            del self._sequences[sequence_id]
        for new in step.new:
            self._sequences[new.id] = SequenceState(
                new, self.grammars, self.loaded.heads, self.loaded.layout.groups
            )
            if new.adapter:
                self._give_adapter(self._sequences[new.id], new.adapter, output)
            if new.images:
                self._sequences[new.id].images = SequenceImages(new.images, self.images)
        for sequence_id, blocks in step.blocks.items():
            self._sequences[sequence_id].tables.append(blocks)
            self.mark_used(0, max(blocks))
        for sequence_id, entries in step.entries.items():
            self._sequences[sequence_id].tables.place(entries)
            for group, _, block in entries:
                self.mark_used(group, block)

    def _give_adapter(
        self, sequence: SequenceState, digest: str, output: m.ModelRunnerOutput
    ) -> None:
        try:
            sequence.adapter_slot = self.adapters.slot(digest)
        except KeyError:
            cause = "a restarted worker could not load the adapter; load it again"
            sequence.fail(RequestError(cause, "invalid_adapter", "model", 500), output)

    def _advance_grammars(self, step: m.SchedulerOutput, output: m.ModelRunnerOutput) -> None:
        """A grammar needs the last sample on the host, so a GPU does wait for these."""
        for sequence_id in [*step.decodes, *[chunk.id for chunk in step.prefills]]:
            sequence = self._sequences[sequence_id]
            if sequence.guided and sequence.processor and not sequence.failed:
                self.collect()
                self.progress += 1
                try:
                    sequence.processor.update(sequence.tokens)
                except RequestError as error:
                    sequence.fail(error, output)

    def _propose(self, step: m.SchedulerOutput, output: m.ModelRunnerOutput) -> Proposals:
        """Ask for draft tokens, and return the proposals that got some."""
        if not (self.proposer and step.max_drafts):
            return {}
        began = time.perf_counter()
        ends = self.manifest.eos_tokens
        proposals = []
        for sequence_id, max_drafts in step.max_drafts.items():
            sequence = self._sequences[sequence_id]
            # After an end token, this is as a rule a step that was sent ahead and will be dropped.
            if not (sequence.failed or sequence.tokens[-1] in ends):
                proposals.append(DraftProposal(sequence, max_drafts, ends))
        with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
            self.proposer.propose(proposals, step)
        output.draft_seconds = time.perf_counter() - began
        return {proposal.sequence.id: proposal for proposal in proposals if proposal.tokens}

    def _try_run(
        self,
        prefills: list[m.Prefill],
        decodes: list[str],
        proposals: Proposals,
        output: m.ModelRunnerOutput,
    ) -> PendingStep | None:
        """Start a forward pass. Return None if memory ran out, or if there is nothing to run."""
        if not (prefills or decodes):
            return None
        self.loaded.batch.clear()
        with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
            if prefills:
                return self.run_prefill(prefills, decodes, proposals)
            return self.run_decode(decodes, proposals)
        output.short_of_memory = True
        log.warning("out of memory in a step", rows=self.loaded.batch.row_count)
        device_memory.release(self.backend.place)  # only now has the error let go of the tensors
        return None

    def _run_in_parts(self, chunks: list[m.Prefill], output: m.ModelRunnerOutput) -> None:
        """Try again, then in parts. A request fails only if its least part cannot run alone."""
        chunks = self._not_failed(chunks)
        if pending := self._try_run(chunks, [], {}, output):
            pending.collect(output)
        elif chunks and len(parts := self._split(chunks)) > 1:
            for part in parts:
                self._run_in_parts(part, output)
        elif chunks:
            error = RequestError(NO_MEMORY, "out_of_memory", status=503)
            self._sequences[chunks[0].id].fail(error, output)

    def _split(self, chunks: list[m.Prefill]) -> list[list[m.Prefill]]:
        if len(chunks) > 1:
            return [chunks[: len(chunks) // 2], chunks[len(chunks) // 2 :]]
        [whole] = chunks
        end = whole.start + whole.length
        sequence = self._sequences[whole.id]
        inside = range(whole.start + 1, end) if self.loaded.pools else ()  # an encoder has none
        places = [at for at in inside if not sequence.images or sequence.images.can_cut(at)]
        cuts = places[(len(places) - 1) // 2 :][:1]
        if cuts and sequence.tables.fill_gaps(whole, self.loaded.scratch_blocks):
            cuts = [at for at in places if at % BLOCK_SIZE == 0] or cuts
        bounds = itertools.pairwise([whole.start, *cuts, end])
        return [[m.Prefill(whole.id, start, stop - start)] for start, stop in bounds]

    def _not_failed(self, chunks: list[m.Prefill]) -> list[m.Prefill]:
        return [chunk for chunk in chunks if not self._sequences[chunk.id].failed]
