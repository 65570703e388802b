"""A scheduler driven by a pretend worker, whose tokens depend on what its pool really holds."""

import zlib
from collections import Counter, deque
from types import SimpleNamespace

from minivllm.scheduler.cache.manager import KVCacheManager
from minivllm.scheduler.plan import Limits
from minivllm.scheduler.queue import Queue
from minivllm.scheduler.scheduler import Scheduler
from minivllm.scheduler.speculation.policy import Speculation
from minivllm.scheduler.tracker import RequestTracker
from minivllm.wire import messages as m

BLOCK = 4
END = 0
AGING = 10


def next_token(context, salt=""):
    return zlib.crc32(bytes(context), zlib.crc32(salt.encode())) % 23


def job(name, prompt, max_tokens=5, ends=(), scored=False):
    sampling = m.Sampling(0, 0, 1, 0, logprobs=0 if scored else None)
    return m.SequenceRequest(
        name, 1, list(prompt), max_tokens, sampling, [], list(ends), "" if scored else None
    )


def task(name, prompt, max_tokens=5, priority=m.NORMAL, n=1):
    return m.TokenizedRequest(
        name, job("", []), [(list(prompt), max_tokens, None)], n, None, priority
    )


def expected_tokens(job, salt=""):
    tokens = list(job.prompt)
    while len(tokens) < len(job.prompt) + job.max_tokens:
        tokens.append(next_token(tokens, salt))
        if tokens[-1] in job.end_tokens:
            break
    return tokens[len(job.prompt) :]


def expected_logprobs(job, salt=""):
    whole = job.prompt + expected_tokens(job, salt)
    first = 1 if job.prompt_logprobs else len(job.prompt)
    ends = range(first, len(whole)) if job.sampling.logprobs is not None else ()
    return [next_token(whole[:end], salt) for end in ends]


class PretendWorker:
    def __init__(self, name="worker", salt="", right=None):
        """`right(request, position)` says whether a guess for that position is."""
        self.name, self.salt, self.right = name, salt, right
        self.pool, self.tokens, self.tables, self.told = {}, {}, {}, {}
        self.computed = Counter()  # (request, position): how often

    def run(self, step):
        for request in step.forget:
            del self.tokens[request], self.tables[request]
        for new in step.new:
            assert new.id not in self.tokens
            self.told[new.id] = new
            self.tokens[new.id], self.tables[new.id] = list(new.tokens), []
        for request, blocks in step.blocks.items():
            self.tables[request] += blocks
        spans = [(request, len(self.tokens[request]) - 1, 1) for request in step.decodes]
        spans += [(chunk.id, chunk.start, chunk.length) for chunk in step.prefills]
        for request, start, length in spans:
            for at in range(start, start + length):
                self.pool[self._slot(request, at)] = self.tokens[request][at]
                self.computed[request, at] += 1
        result, self.samples = m.ModelRunnerOutput(self.name, step.number), 0
        for request, start, length in spans:
            for at in range(max(start, self.told[request].wanted_from), start + length):
                self._output(request, at, result)
        for request, room in step.max_drafts.items():
            self._propose(request, room, result)
        result.seconds = 1 + sum(result.drafted.values()) / 10
        return result

    def _propose(self, request, room, result):
        """A wrong candidate leaves rubbish in its slot and in all that follow."""
        tokens, first = self.tokens[request], len(self.tokens[request]) - 1
        count = 0 if tokens[-1] == END else room  # an end token is never a candidate
        for at in range(first, first + count):
            right = at == len(tokens) - 1 and tokens[at] != END and self.right(request, at)
            self.pool[self._slot(request, at)] = tokens[at] if right else None
            if right:
                self._output(request, at, result)
            else:
                self.samples += 1
        if count:
            result.drafted[request] = count

    def _output(self, request, at, result):
        """A score is pretend too: the token that would follow its position."""
        told, last = self.told[request], at == len(self.tokens[request]) - 1
        if last and not told.samples:
            return
        self.samples += 1
        table = self.tables[request]
        held = [self.pool[table[each // BLOCK], each % BLOCK] for each in range(at + 1)]
        token = next_token(held, self.salt)
        if told.sampling.logprobs is not None:
            result.logprobs.setdefault(request, []).append(token)
        if last:
            result.tokens.setdefault(request, []).append(token)
            self.tokens[request].append(token)

    def _slot(self, request, position):
        return self.tables[request][position // BLOCK], position % BLOCK


class Simulator:
    def __init__(
        self,
        blocks=64,
        size=8,
        tokens=32,
        depth=2,
        window=0.0,
        max_idle=None,
        samples=8,
        right=None,
        cost=0,
    ):
        self.cache = KVCacheManager(blocks, BLOCK, blocks if max_idle is None else max_idle)
        self.tracker, limits = RequestTracker(), Limits(size, tokens, samples, depth, window)
        self.scheduler = Scheduler(self.cache, limits, Queue(AGING), self.tracker, send=None)
        self.worker, self.now = PretendWorker(right=right), 0.0
        if right:
            self.scheduler.speculation = Speculation(
                m.DraftCost(8, cost), 0.5, self.tracker.spec_stats
            )
        self.sent, self.steps = deque(), []
        self.cached, self.outputs, self.released = {}, {}, Counter()
        self.logprobs, self.read = {}, []

    def add(self, *sequence_requests, priority=m.NORMAL):
        for each in sequence_requests:
            alone = SimpleNamespace(
                id=each.id, grammar=None, priority=priority, sequence_requests=[each].copy
            )
            self.scheduler.waiting.add(*self.tracker.enter(alone, self.now))
        return self

    def abort(self, name):
        for sequence in list(self.tracker.open.get(name, {}).values()):
            self.scheduler.withdraw(sequence)
            self.tracker.release(sequence)

    def plan(self):
        while step := self.scheduler.plan(self.now):
            self.sent.append(step)
            self.steps.append(step)
        self._collect()

    def finish_step(self):
        if self.sent:
            self.scheduler.apply(self.worker.run(self.sent.popleft()), self.now)
            assert self.worker.samples <= self.scheduler.limits.max_samples
        self._collect()

    def run(self):
        self.plan()
        while self.sent:
            assert len(self.steps) < 20_000, "no end"
            self.finish_step()
            self.plan()
        return self

    def _collect(self):
        if outputs := self.tracker.take_outputs():
            for started in outputs.started:
                assert started.request.id not in self.cached
                self.cached[started.request.id] = started.cached_tokens
            for request, tokens in outputs.tokens.items():
                assert request in self.cached and not self.released[request]
                self.outputs.setdefault(request, []).extend(tokens)
            for request, logprobs in outputs.logprobs.items():
                self.logprobs.setdefault(request, []).extend(logprobs)
            self.read += outputs.read
            self.released.update(outputs.released)
