"""Continuous batching for one worker: `plan` makes its next step, and `apply` takes the result.

One rule covers prefill, chunks, prefix hits, decode, preemption and recovery from a crash: a
sequence's computed tokens catch up with its known tokens, under a budget of tokens per step.
"""

import itertools
import math
from collections import deque

from minivllm.scheduler.cache.manager import KVCacheManager
from minivllm.scheduler.grammar_gate import GrammarGate
from minivllm.scheduler.plan import Limits, Plan
from minivllm.scheduler.queue import Queue
from minivllm.scheduler.sequence import Sequence
from minivllm.scheduler.speculation.policy import Speculation
from minivllm.scheduler.tracker import RequestTracker
from minivllm.wire.loop import Send
from minivllm.wire.messages import HIGH, ModelRunnerOutput, SchedulerOutput


class Scheduler:
    def __init__(
        self,
        cache: KVCacheManager,
        limits: Limits,
        queue: Queue,
        tracker: RequestTracker,
        send: Send,
    ) -> None:
        self.cache, self.limits, self.waiting, self._tracker = cache, limits, queue, tracker
        self.gate = GrammarGate(send)
        self.running: dict[str, Sequence] = {}  # in the order of their admission
        self.in_flight: deque[Plan] = deque()
        self.speculation: Speculation | None = None
        self.preemptions = 0
        self.more_follow = False  # whether requests are known to be on their way
        self._short_of_blocks = False  # for the next in the queue
        self._suspect: Sequence | None = None  # the last that was admitted to run alone
        self._forget: list[str] = []
        self._numbers = itertools.count(1)

    @property
    def free_slots(self) -> int:
        return 0 if self._short_of_blocks else max(0, self.limits.max_num_seqs - len(self.running))

    def holds(self, sequence: Sequence) -> bool:
        return sequence in self.waiting or sequence.id in self.running

    def withdraw(self, sequence: Sequence) -> None:
        """Let go of one that has ended, or of a waiting one that moves to another worker."""
        self.gate.release(sequence)
        if self.running.pop(sequence.id, None):
            self._forget.append(sequence.id)
            self._free_if_done(sequence)
        else:
            self.waiting.remove(sequence)

    def plan(self, now: float) -> SchedulerOutput | None:
        """The next step, if there is work and the worker has room for it."""
        if len(self.in_flight) >= self.limits.steps_in_flight or now < self.window_end():
            return None
        if not self._make_room():
            return None
        plan = Plan(SchedulerOutput(0, self._forget, [], {}, [], []), self.limits)
        if suspect := self._next_suspect(now):
            self._plan_alone(plan, suspect, now)
        else:
            self._admit(plan, now)
            plan.fill(self.running.values())
            self._speculate(plan)
        if not plan.parts:
            return None
        plan.step.number, self._forget = next(self._numbers), []
        self.in_flight.append(plan)
        return plan.step

    def apply(self, result: ModelRunnerOutput, now: float) -> Plan:
        """Take the result of the oldest step in flight, and return that step's plan."""
        plan, outputs = self.in_flight.popleft(), self._tracker.outputs
        if self.speculation:
            self.speculation.note(plan, result)
        for sequence, count in plan.parts:
            sequence.steps_in_flight -= 1
            sequence.computed += count
            if draft_tokens := plan.step.max_drafts.get(sequence.id):
                sequence.settle(draft_tokens, result)
            if sequence.finished:  # the step was planned before we knew; its sample is dropped
                self._free_if_done(sequence)
                continue
            if failure := result.failed.get(sequence.id):  # its blocks were not filled
                outputs.failed.append(failure)
            else:
                ended = sequence.advance(result, outputs, now)
                self.cache.cache_full_blocks(sequence)
            if failure or ended:
                self.withdraw(sequence)
                self._tracker.release(sequence)
        return plan

    def in_hand(self) -> set[Sequence]:
        """What the worker may be working on at this moment."""
        new = {each.id for plan in self.in_flight for each in plan.step.new}
        planned = {sequence for plan in self.in_flight for sequence, _ in plan.parts}
        return planned | {s for s in self.running.values() if s.id in new} | self.gate.compiling()

    def window_end(self) -> float:
        """An idle worker waits until then for requests on their way, unless its batch is full."""
        waiting, limits = self.waiting, self.limits
        if self.running or not self.more_follow or not waiting or waiting.urgent:
            return -math.inf
        if len(waiting) >= limits.max_num_seqs or waiting.tokens >= limits.batch_tokens:
            return -math.inf
        return min(sequence.arrived for sequence in waiting) + limits.window

    def _speculate(self, plan: Plan) -> None:
        """Only with blocks to spare: a guess is never worth a preemption."""
        if self.speculation and self.cache.available > len(self.running):
            for sequence, count in self.speculation.offers(plan):
                if self.cache.append(sequence, sequence.scheduled + count):
                    plan.add_drafts(sequence, count)

    def _make_room(self) -> bool:
        """Preempt until each decode has a slot, and each urgent sequence a seat and its blocks.

        Returns False to let the steps in flight return first: they may free blocks, and a sequence
        with nothing in flight can be preempted without leaving a stale result behind.
        """
        while not (self._reserve_decodes() and self._slots_suffice()):
            if self.in_flight:
                return False
            victim = max(self.running.values(), key=lambda each: (each.priority, each.serial))
            del self.running[victim.id]
            self.cache.free(victim)
            self._forget.append(victim.id)
            self.waiting.add(victim)
            self.preemptions += 1
        return True

    def _reserve_decodes(self) -> bool:
        cache, size = self.cache, self.cache.block_size
        full = [each for each in self.running.values() if each.scheduled >= len(each.blocks) * size]
        return all(cache.append(each, each.known) for each in full if each.decoding)

    def _slots_suffice(self) -> bool:
        running, max_num_seqs = self.running.values(), self.limits.max_num_seqs
        if not self.waiting.urgent or all(each.priority == HIGH for each in running):
            return len(running) <= max_num_seqs
        first = self.waiting.urgent[:max_num_seqs]
        ready = [each for each in first if not (each.suspect or self._held(each))]
        if not ready:
            return len(running) <= max_num_seqs
        blocks = sum(map(self.cache.need, ready)) + len(running) + len(ready) - 1
        return len(running) + len(first) <= max_num_seqs and blocks <= self.cache.available

    def _held(self, sequence: Sequence) -> bool:
        """Whether it waits for its grammar, or for a prefix that another is computing."""
        if not self.gate.passes(sequence):
            return True
        maker = self.cache.maker_of_prefix(sequence)
        return maker is not None and maker.priority <= sequence.priority

    def _admit(self, plan: Plan, now: float) -> None:
        self._short_of_blocks = False
        for sequence in self.waiting.first(self.free_slots, now) if self.waiting else ():
            if sequence.suspect:
                return
            if self._held(sequence):
                continue
            if not self._fits(sequence):
                self._short_of_blocks = True
                return
            self._start(plan, sequence, now)

    def _fits(self, sequence: Sequence) -> bool:
        """With a spare block for each running sequence, or it would soon be preempted."""
        return self.cache.need(sequence) + len(self.running) <= self.cache.available

    def _start(self, plan: Plan, sequence: Sequence, now: float) -> None:
        self.waiting.take(sequence, now)
        self.running[sequence.id] = sequence
        cached = self.cache.allocate(sequence)
        plan.step.new.append(sequence.introduce(cached))
        if not sequence.started:
            self._tracker.start(sequence, cached, now)

    def _next_suspect(self, now: float) -> Sequence | None:
        """One that may have killed workers has the worker to itself, until it gets further."""
        last = self._suspect
        if last and last.suspect and last.id in self.running:
            return last
        self._suspect = None
        if self.waiting and len(self.running) < self.limits.max_num_seqs:
            [head] = self.waiting.first(1, now)
            return head if head.suspect and self._fits(head) else None
        return None

    def _plan_alone(self, plan: Plan, suspect: Sequence, now: float) -> None:
        if not self.in_flight and self.gate.passes(suspect):
            if suspect in self.waiting:
                self._start(plan, suspect, now)
            self._suspect = suspect
            plan.fill([suspect])

    def _free_if_done(self, sequence: Sequence) -> None:
        if not sequence.steps_in_flight:  # until then the worker may still write to its blocks
            self.cache.free(sequence)
