"""Continuous batching for one worker: `plan` makes its next step, and `apply` takes the result.

One rule covers prefill, chunks, prefix hits, decode and preemption: a sequence's computed tokens
catch up with its known tokens, under a budget of tokens per step.
"""

import itertools
import math
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from minivllm.scheduler.kv_cache import KVCacheManager
from minivllm.scheduler.sequence import Sequence
from minivllm.wire.messages import Outputs, Prefill, Started, Step, StepResult
from minivllm.wire.parts import Job


@dataclass(frozen=True)
class Limits:
    batch_size: int
    batch_tokens: int
    batch_draws: int  # rows that are sampled or scored; no fewer than `batch_size`
    steps_in_flight: int
    window: float  # seconds


@dataclass
class Plan:
    step: Step
    parts: list[tuple[Sequence, int]] = field(default_factory=list)  # each with its token count
    tokens: int = 0
    draws: int = 0  # at most
    context: int = 0  # the sum of the sequences' lengths


class Scheduler:
    def __init__(self, cache: KVCacheManager, limits: Limits) -> None:
        self.cache, self.limits = cache, limits
        self.waiting: OrderedDict[str, Sequence] = OrderedDict()
        self.running: dict[str, Sequence] = {}  # oldest first
        self.in_flight: deque[Plan] = deque()
        self.preemptions = 0
        self.more_follow = False  # whether requests are known to be on their way
        self._outputs = Outputs()
        self._forget: list[str] = []
        self._numbers = itertools.count(1)

    def add(self, job: Job, now: float) -> None:
        self.waiting[job.id] = Sequence(job, now, list(job.prompt))

    def abort(self, request: str) -> None:
        if self.waiting.pop(request, None):
            self._outputs.released.append(request)
        elif sequence := self.running.get(request):
            self._finish(sequence)

    def plan(self, now: float) -> Step | None:
        """The next step, if there is work and the worker has room for it."""
        if len(self.in_flight) >= self.limits.steps_in_flight or now < self.window_end():
            return None
        decodes = self._reserve_decodes()
        if decodes is None:
            return None
        plan = Plan(Step(0, self._forget, [], {}, [], []))
        for sequence in decodes:
            plan.step.decodes.append(sequence.id)
            self._schedule(plan, sequence, 1)
        for sequence in self.running.values():
            if sequence.prefilling:
                self._plan_prefill(plan, sequence)
        self._admit(plan)
        if not plan.parts:
            return None
        plan.step.number, self._forget = next(self._numbers), []
        self.in_flight.append(plan)
        return plan.step

    def apply(self, result: StepResult) -> Plan:
        """Take the result of the oldest step in flight, and return that step's plan."""
        plan = self.in_flight.popleft()
        for sequence, count in plan.parts:
            sequence.steps_in_flight -= 1
            sequence.computed += count
            if sequence.finished:  # the step was planned before we knew; its sample is dropped
                self._free_if_done(sequence)
                continue
            if failure := result.failed.get(sequence.id):  # its blocks were not filled
                self._outputs.failed.append(failure)
                self._finish(sequence)
                continue
            self.cache.publish(sequence)
            if self._take(sequence, result):
                self._finish(sequence)
        return plan

    def _take(self, sequence: Sequence, result: StepResult) -> bool:
        """Pass on what the step made for this sequence. True if that was the last of it."""
        outputs, job = self._outputs, sequence.job
        if scores := result.scores.get(job.id):
            sequence.scored += len(scores)
            outputs.scores.setdefault(job.id, []).extend(scores)
        if tokens := result.tokens.get(job.id):
            sequence.draws_in_flight -= 1
            sequence.tokens += tokens
            outputs.tokens.setdefault(job.id, []).extend(tokens)
            return len(sequence.tokens) >= sequence.max_length or tokens[-1] in job.end_tokens
        if read := sequence.computed == sequence.max_length:
            outputs.read[job.id] = result.embeddings.get(job.id)
        return read

    def take_outputs(self) -> Outputs | None:
        """What the detokenizer has not been told yet."""
        outputs = self._outputs
        if not (outputs.started or outputs.tokens or outputs.scores or outputs.released):
            return None
        self._outputs = Outputs()
        return outputs

    def window_end(self) -> float:
        """An idle worker waits until then for requests on their way, unless its batch is full."""
        if self.running or not self.waiting or not self.more_follow:
            return -math.inf
        if len(self.waiting) >= self.limits.batch_size:
            return -math.inf
        if sum(len(s.tokens) for s in self.waiting.values()) >= self.limits.batch_tokens:
            return -math.inf
        return next(iter(self.waiting.values())).arrived + self.limits.window

    def _reserve_decodes(self) -> list[Sequence] | None:
        """Find a slot for each decode, preempting the youngest sequences if the pool is full.

        Returns None to let the steps in flight return first: they may free blocks, and a sequence
        with nothing in flight can be preempted without leaving a stale result behind.
        """
        while True:
            decodes = [s for s in self.running.values() if s.decoding][: self.limits.batch_tokens]
            if all(self.cache.append(sequence, sequence.known) for sequence in decodes):
                return decodes
            if self.in_flight:
                return None
            self._preempt()

    def _preempt(self) -> None:
        """The youngest keeps its tokens, loses its blocks, and goes to the front of the queue."""
        _, sequence = self.running.popitem()
        self.cache.free(sequence)
        self._forget.append(sequence.id)
        self.waiting[sequence.id] = sequence
        self.waiting.move_to_end(sequence.id, last=False)
        self.preemptions += 1

    def _admit(self, plan: Plan) -> None:
        limits = self.limits
        if len(self.running) >= limits.batch_size:
            return
        for sequence in list(itertools.islice(self.waiting.values(), limits.batch_size)):
            if len(self.running) >= limits.batch_size or not self._room(plan, sequence):
                return
            if self.cache.prefix_is_coming(sequence):
                continue
            # A spare block for each running sequence, or the newcomer would soon be preempted.
            cached = self.cache.allocate(sequence, headroom=len(self.running))
            if cached is None:
                return
            self.running[sequence.id] = self.waiting.pop(sequence.id)
            sequence.computed = sequence.scheduled = cached
            sequence.prefill_end, sequence.blocks_sent = len(sequence.tokens), 0
            plan.step.new.append(sequence.introduction())
            if not sequence.started:
                sequence.started = True
                self._outputs.started.append(Started(sequence.job, cached))
            self._plan_prefill(plan, sequence)

    def _room(self, plan: Plan, sequence: Sequence) -> int:
        """How many tokens of this prefill the step could still take."""
        tokens, draws = self.limits.batch_tokens - plan.tokens, self.limits.batch_draws - plan.draws
        return min(tokens, draws) if sequence.job.scores_prompt or not draws else tokens

    def _plan_prefill(self, plan: Plan, sequence: Sequence) -> None:
        if count := min(sequence.prefill_end - sequence.scheduled, self._room(plan, sequence)):
            plan.step.prefills.append(Prefill(sequence.id, sequence.scheduled, count))
            self._schedule(plan, sequence, count)

    def _schedule(self, plan: Plan, sequence: Sequence, count: int) -> None:
        sequence.scheduled += count
        sequence.steps_in_flight += 1
        if sequence.scheduled == sequence.known < sequence.max_length:
            sequence.draws_in_flight += 1
        if sequence.blocks_sent < len(sequence.blocks):
            plan.step.blocks[sequence.id] = sequence.blocks[sequence.blocks_sent :]
            sequence.blocks_sent = len(sequence.blocks)
        plan.parts.append((sequence, count))
        plan.tokens += count
        plan.draws += count if sequence.job.scores_prompt else 1
        plan.context += sequence.scheduled

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self.running[sequence.id]
        self._forget.append(sequence.id)
        self._outputs.released.append(sequence.id)
        self._free_if_done(sequence)

    def _free_if_done(self, sequence: Sequence) -> None:
        if not sequence.steps_in_flight:  # until then the worker may still write to its blocks
            self.cache.free(sequence)
