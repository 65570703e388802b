"""Continuous batching for one worker: `schedule` a step, then `update_from_output`.

One rule covers prefill, chunks, prefix hits, decode, preemption and recovery from a crash: a
sequence's computed tokens catch up with its known tokens, under a budget of tokens per step.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass

from minivllm.scheduler.batch import Limits, ScheduledBatch
from minivllm.scheduler.cache.interface import CacheManager
from minivllm.scheduler.disk.gate import DiskGate
from minivllm.scheduler.fairness import over_its_share, places
from minivllm.scheduler.grammar_gate import GrammarGate
from minivllm.scheduler.image_gate import ImageGate
from minivllm.scheduler.queue import WaitingQueue
from minivllm.scheduler.sequence import Sequence
from minivllm.scheduler.speculation.policy import SpeculationPolicy
from minivllm.scheduler.tracker import RequestTracker
from minivllm.wire.messages import HIGH, ModelRunnerOutput, SchedulerOutput


@dataclass(eq=False)
class Scheduler:
    cache: CacheManager
    limits: Limits
    waiting: WaitingQueue
    tracker: RequestTracker
    grammars: GrammarGate
    speculation: SpeculationPolicy | None = None
    disk: DiskGate | None = None
    images: ImageGate | None = None

    def __post_init__(self) -> None:
        self.running: dict[str, Sequence] = {}  # in the order of their admission
        self.waiting.running = self.running.values()
        self.in_flight: deque[ScheduledBatch] = deque()
        self.internal = RequestTracker(self.tracker.serials)  # its outputs stay in this stage
        self.preemptions = 0
        self.more_follow = False  # whether requests are known to be on their way
        self._out_of_blocks = False  # for the next waiting sequence
        self._suspect: Sequence | None = None  # the last that was admitted to run alone
        self._forget: list[str] = []  # sequences whose state the worker may drop
        self._step_numbers = itertools.count(1)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self.waiting or sequence.id in self.running

    @property
    def free_slots(self) -> int:
        return 0 if self._out_of_blocks else max(0, self.limits.max_num_seqs - len(self.running))

    def schedule(self, now: float) -> SchedulerOutput | None:
        """Return the next step, if there is work and the worker has room for it."""
        if len(self.in_flight) >= self.limits.steps_in_flight or now < self.batch_window_end():
            return None
        if not self._preempt_as_needed(now):
            return None
        step = SchedulerOutput(0, self._forget, [], {}, [], [])
        batch = ScheduledBatch(step, self.limits, self.cache)
        if suspect := self._next_suspect(now):
            self._schedule_alone(batch, suspect, now)
        else:
            self._admit_waiting(batch, now)
            batch.fill(self.running.values())
            self._schedule_drafts(batch)
        if not batch.scheduled:
            return None
        batch.step.number = next(self._step_numbers)
        self._forget = []
        self.in_flight.append(batch)
        return batch.step

    def update_from_output(self, output: ModelRunnerOutput, now: float) -> ScheduledBatch:
        """Take the output of the oldest step in flight, and return that step's batch."""
        batch = self.in_flight.popleft()
        if self.speculation:
            self.speculation.record(batch, output)
            batch.num_tokens -= sum(batch.step.max_drafts.values()) - sum(output.drafted.values())
        for sequence, num_tokens in batch.scheduled:
            sequence.steps_in_flight -= 1
            sequence.num_computed += num_tokens
            if max_drafts := batch.step.max_drafts.get(sequence.id):
                sequence.resolve_drafts(max_drafts, output)
            if sequence.finished:  # after this step was scheduled, so its sample is dropped
                self._free_if_done(sequence)
                continue
            tracker = self.internal if sequence.internal else self.tracker
            if failure := output.failed.get(sequence.id):  # its blocks were not filled
                tracker.outputs.failed.append(failure)
                if failure.code == "not_finite":  # a NaN spoils the rows before it in its chunk
                    self.cache.pool.prefix_cache.forget(sequence.block_hashes)
            else:
                finished = sequence.append_output(output, tracker.outputs, now)
                self.cache.cache_full_blocks(sequence)
            if failure or finished:
                self.remove(sequence)
                tracker.finish(sequence)
        return batch

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence that has finished, or a waiting one that moves to another worker."""
        self.grammars.release(sequence)
        if self.images and sequence.pixels:
            self.images.release(sequence)
        if self.disk:
            self.disk.release(sequence)
        if self.running.pop(sequence.id, None):
            self._forget.append(sequence.id)
            self._free_if_done(sequence)
        else:
            self.waiting.remove(sequence)

    def sequences_in_flight(self) -> set[Sequence]:
        """Return the sequences that the worker may be computing, or preparing for."""
        new_ids = {each.id for batch in self.in_flight for each in batch.step.new}
        admitted = {each for each in self.running.values() if each.id in new_ids}
        scheduled = {each for batch in self.in_flight for each, _ in batch.scheduled}
        encoding = self.images.waiting() if self.images else set()
        return scheduled | admitted | encoding | self.grammars.compiling()

    def batch_window_end(self) -> float:
        """Return the time until which an idle worker waits for its batch to fill."""
        waiting = self.waiting
        if self.running or not self.more_follow or not waiting or waiting.high:
            return -math.inf
        if len(waiting) >= self.limits.max_num_seqs or waiting.tokens >= self.limits.batch_tokens:
            return -math.inf
        return min(sequence.arrived_at for sequence in waiting) + self.limits.batch_window

    def _preempt_as_needed(self, now: float) -> bool:
        """Preempt until every sequence can go on and whoever is owed a place can have one.

        Return False to let the steps in flight return first: they may free blocks, and a sequence
        with nothing in flight can be preempted without leaving a stale output behind.
        """
        while victim := self._victim(now):
            if self.in_flight:
                return False
            del self.running[victim.id]
            self.cache.free(victim)
            self._forget.append(victim.id)
            self.waiting.add(victim)
            self.preemptions += 1
        return True

    def _victim(self, now: float) -> Sequence | None:
        running = self.running.values()
        if not (self._all_can_go_on() and self._has_room()):
            held = places(running)
            return max(running, key=lambda each: (each.priority, held[each.caller], each.serial))
        if not (
            self.waiting and (self.waiting.has_named_callers or any(s.caller for s in running))
        ):
            return None
        [head] = self.waiting.peek(1, now)
        if not (victim := over_its_share(running, head)) or head.suspect or self._is_blocked(head):
            return None
        fits = len(running) < self.limits.max_num_seqs and self._can_allocate(head)
        return None if fits else victim

    def _all_can_go_on(self) -> bool:
        """Give each decode its next slot, and see that no prefill lacks room for a chunk."""
        full = [each for each in self.running.values() if each.num_scheduled >= each.num_slots]
        grown = all(self.cache.allocate_slots(s, s.num_known) for s in full if s.decoding)
        prefills = (s for s in self.running.values() if s.num_slots < s.prefill_end)
        chunks = ((s, s.least_chunk()) for s in prefills)
        return grown and all(self.cache.chunk_length(s, least) == least for s, least in chunks)

    def _has_room(self) -> bool:
        """Whether the running sequences fit, with the high-priority ones that could preempt."""
        running = self.running.values()
        spare_slots = self.limits.max_num_seqs - len(running)
        if not self.waiting.high or all(each.priority == HIGH for each in running):
            return spare_slots >= 0
        high = self.waiting.high[: self.limits.max_num_seqs]
        ready = [each for each in high if not (each.suspect or self._is_blocked(each))]
        if not ready:
            return spare_slots >= 0
        return len(high) <= spare_slots and self.cache.fits(ready, len(running) + len(ready) - 1)

    def _admit_waiting(self, batch: ScheduledBatch, now: float) -> None:
        self._out_of_blocks = False
        for sequence in self.waiting.peek(self.free_slots, now) if self.waiting else ():
            if sequence.suspect:
                return
            if self._is_blocked(sequence):
                continue
            if not self._can_allocate(sequence):
                self._out_of_blocks = True
                return
            self._admit(batch, sequence, now)

    def _is_blocked(self, sequence: Sequence) -> bool:
        """Whether a sequence must wait for its grammar, its images, or a prefix on its way."""
        if not self.grammars.is_ready(sequence):
            return True
        producer = self.cache.prefix_producer(sequence)
        if producer and producer.priority <= sequence.priority:
            return True
        if self.disk and not self.disk.is_ready(sequence, self._can_allocate):
            return True
        return not self._has_images(sequence)

    def _has_images(self, sequence: Sequence) -> bool:
        return not (self.images and sequence.pixels) or self.images.is_ready(sequence)

    def _can_allocate(self, sequence: Sequence) -> bool:
        """Leave a spare block for each running sequence, or the new one is soon preempted."""
        return self.cache.fits([sequence], len(self.running))

    def _admit(self, batch: ScheduledBatch, sequence: Sequence, now: float) -> None:
        self.waiting.take(sequence, now)
        self.running[sequence.id] = sequence
        num_cached = self.cache.allocate(sequence)
        if self.disk:
            self.disk.release(sequence)
        batch.step.new.append(sequence.start_on_worker(num_cached))
        if not sequence.started:
            tracker = self.internal if sequence.internal else self.tracker
            tracker.start(sequence, num_cached, now)

    def _schedule_drafts(self, batch: ScheduledBatch) -> None:
        """Speculate only with blocks to spare: a draft token is never worth a preemption."""
        if self.speculation and self.cache.fits([], len(self.running) + 1):
            for sequence, count in self.speculation.choose_drafts(batch):
                if self.cache.allocate_slots(sequence, sequence.num_scheduled + count):
                    batch.add_drafts(sequence, count)

    def _next_suspect(self, now: float) -> Sequence | None:
        """Return a sequence that may have crashed workers. It runs alone until it progresses."""
        last = self._suspect
        if last and last.suspect and last.id in self.running:
            return last
        self._suspect = None
        if self.waiting and len(self.running) < self.limits.max_num_seqs:
            [head] = self.waiting.peek(1, now)
            return head if head.suspect and self._can_allocate(head) else None
        return None

    def _schedule_alone(self, batch: ScheduledBatch, suspect: Sequence, now: float) -> None:
        if not self.in_flight and self.grammars.is_ready(suspect):
            if suspect in self.waiting:
                if not self._has_images(suspect):
                    return
                self._admit(batch, suspect, now)
            self._suspect = suspect
            batch.fill([suspect])

    def _free_if_done(self, sequence: Sequence) -> None:
        if not sequence.steps_in_flight:  # until then the worker may still write to its blocks
            self.cache.free(sequence)
