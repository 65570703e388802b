"""A scheduler driven by a pretend worker, whose tokens depend on what its pool really holds."""

import zlib
from collections import Counter, deque

from minivllm.scheduler.kv_cache import KVCacheManager
from minivllm.scheduler.scheduler import Limits, Scheduler
from minivllm.wire import messages as m

BLOCK = 4
END = 0


def next_token(context):
    return zlib.crc32(repr(list(context)).encode()) % 23


def job(name, prompt, max_tokens=5, ends=()):
    return m.Job(name, 1, list(prompt), max_tokens, m.Sampling(0, 0, 1, 0), [], list(ends))


def expected_tokens(job):
    tokens = list(job.prompt)
    while len(tokens) < len(job.prompt) + job.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in job.end_tokens:
            break
    return tokens[len(job.prompt) :]


class PretendWorker:
    def __init__(self):
        self.pool, self.tokens, self.tables = {}, {}, {}
        self.computed = Counter()  # (request, position): how often

    def run(self, step):
        for request in step.forget:
            del self.tokens[request], self.tables[request]
        for new in step.new:
            assert new.id not in self.tokens
            self.tokens[new.id], self.tables[new.id] = list(new.tokens), []
        for request, blocks in step.blocks.items():
            self.tables[request] += blocks
        spans = [(request, len(self.tokens[request]) - 1, 1) for request in step.decodes]
        spans += [(chunk.id, chunk.start, chunk.length) for chunk in step.prefills]
        for request, start, length in spans:
            for at in range(start, start + length):
                self.pool[self._slot(request, at)] = self.tokens[request][at]
                self.computed[request, at] += 1
        drawn = {
            request: [next_token(self.pool[self._slot(request, at)] for at in range(start + n))]
            for request, start, n in spans
            if start + n == len(self.tokens[request])
        }
        for request, tokens in drawn.items():
            self.tokens[request] += tokens
        return m.StepResult("worker", step.number, drawn)

    def _slot(self, request, position):
        return self.tables[request][position // BLOCK], position % BLOCK


class Simulator:
    def __init__(self, blocks=64, size=8, tokens=32, depth=2, window=0.0, max_idle=None):
        self.cache = KVCacheManager(blocks, BLOCK, blocks if max_idle is None else max_idle)
        self.scheduler = Scheduler(self.cache, Limits(size, tokens, depth, window))
        self.worker, self.now = PretendWorker(), 0.0
        self.sent, self.steps = deque(), []
        self.cached, self.outputs, self.released = {}, {}, Counter()

    def add(self, *jobs):
        for each in jobs:
            self.scheduler.add(each, self.now)
        return self

    def plan(self):
        while step := self.scheduler.plan(self.now):
            self.sent.append(step)
            self.steps.append(step)
        self._collect()

    def finish_step(self):
        if self.sent:
            self.scheduler.apply(self.worker.run(self.sent.popleft()))
        self._collect()

    def run(self):
        self.plan()
        while self.sent:
            assert len(self.steps) < 20_000, "no end"
            self.finish_step()
            self.plan()
        return self

    def _collect(self):
        if outputs := self.scheduler.take_outputs():
            for started in outputs.started:
                assert started.job.id not in self.cached
                self.cached[started.job.id] = started.cached_tokens
            for request, tokens in outputs.tokens.items():
                assert request in self.cached and not self.released[request]
                self.outputs.setdefault(request, []).extend(tokens)
            self.released.update(outputs.released)
