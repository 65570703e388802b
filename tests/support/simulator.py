"""A scheduler driven by a pretend worker, whose tokens depend on what its pool really holds."""

import random
import zlib
from collections import Counter, deque
from types import SimpleNamespace

from minivllm.control.disk_tier import DiskTier
from minivllm.scheduler.batch import Limits
from minivllm.scheduler.cache.block_pool import BlockPool, PrefixCache
from minivllm.scheduler.cache.coordinator import make_cache_manager
from minivllm.scheduler.grammar_gate import GrammarGate
from minivllm.scheduler.queue import WaitingQueue
from minivllm.scheduler.scheduler import Scheduler
from minivllm.scheduler.speculation.policy import SpeculationPolicy
from minivllm.scheduler.tracker import RequestTracker
from minivllm.wire import messages as m
from tests.support.sliding import BLOCK, SlidingPool

BLOCK_BYTES = 100
END = 0
AGING = 10


def next_token(context, salt=""):
    return zlib.crc32(bytes(context), zlib.crc32(salt.encode())) % 23


def sequence_request(name, prompt, max_tokens=5, ends=(), logprobs=False):
    sampling = m.Sampling(0, 0, 1, 0, logprobs=0 if logprobs else None)
    return m.SequenceRequest(
        name, 1, list(prompt), max_tokens, sampling, [], list(ends), "" if logprobs else None
    )


def tokenized_request(name, prompt, max_tokens=5, priority=m.NORMAL, n=1):
    return m.TokenizedRequest(
        name, sequence_request("", []), [(list(prompt), max_tokens, None)], n, None, priority
    )


def expected_tokens(request, salt=""):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens, salt))
        if tokens[-1] in request.end_tokens:
            break
    return tokens[len(request.prompt) :]


def expected_logprobs(request, salt=""):
    whole = request.prompt + expected_tokens(request, salt)
    first = 1 if request.prompt_logprobs else len(request.prompt)
    ends = range(first, len(whole)) if request.sampling.logprobs is not None else ()
    return [next_token(whole[:end], salt) for end in ends]


def assert_no_block_is_held(cache):
    assert not getattr(cache, "full", cache)._producers
    assert not any(group.tables for group in getattr(cache, "sliding", ()))
    pools = cache.pool.prefix_cache.pools
    for pool in pools:
        assert not pool.ref_counts
        assert sorted([*pool.free, *pool.idle]) == list(range(pool.num_blocks))
    assert sum(len(p.idle) * p.block_bytes for p in pools) <= cache.pool.prefix_cache.max_bytes


class PretendWorker:
    def __init__(self, name="worker", salt="", right=None, sliding=()):
        """`right(sequence_id, position)` says whether the draft token at that position is right."""
        self.name = name
        self.salt = salt
        self.right = right
        self.step_seconds = lambda drafted: 1 + drafted / 10
        self.pool = {}  # tokens, by (block, offset)
        self.sliding = [SlidingPool(group) for group in sliding]
        self.tokens, self.tables, self.admitted = {}, {}, {}  # by sequence id
        self.computed = Counter()  # (sequence_id, position): how often

    def run(self, step):
        for sequence_id in step.forget:
            del self.tokens[sequence_id], self.tables[sequence_id]
        for new in step.new:
            assert new.id not in self.tokens
            self.admitted[new.id] = new
            self.tokens[new.id] = list(new.tokens)
            self.tables[new.id] = []
            for pool in self.sliding:
                pool.tables[new.id] = {}
        for sequence_id, blocks in step.blocks.items():
            self.tables[sequence_id] += blocks
        for sequence_id, entries in step.entries.items():
            for group, index, block in entries:
                assert index < len(self.tables[sequence_id])
                self.sliding[group - 1].tables[sequence_id][index] = block
        spans = [
            (sequence_id, len(self.tokens[sequence_id]) - 1, 1) for sequence_id in step.decodes
        ]
        spans += [(chunk.id, chunk.start, chunk.length) for chunk in step.prefills]
        for sequence_id, start, length in spans:
            for at in range(start, start + length):
                self.pool[self._slot(sequence_id, at)] = self.tokens[sequence_id][at]
                self.computed[sequence_id, at] += 1
        for pool in self.sliding:
            self._slide(pool, spans)
        result = m.ModelRunnerOutput(self.name, step.number)
        self.samples = 0
        for sequence_id, start, length in spans:
            for at in range(max(start, self.admitted[sequence_id].output_start), start + length):
                self._output(sequence_id, at, result)
        for sequence_id, room in step.max_drafts.items():
            self._propose(sequence_id, room, result)
        result.seconds = self.step_seconds(sum(result.drafted.values()))
        return result

    def _slide(self, pool, spans):
        """All write before any reads, which shows a block that two of them were given."""
        for sequence_id, start, length in spans:
            for at in range(start, start + length):
                pool.write(sequence_id, at, self.tokens[sequence_id][: at + 1], may_skip=True)
        for sequence_id, start, _ in spans:
            pool.read(sequence_id, start, self.tokens[sequence_id])

    def _propose(self, sequence_id, room, result):
        """A rejected draft token leaves rubbish in its slot and in all that follow."""
        tokens = self.tokens[sequence_id]
        first = len(tokens) - 1
        count = 0 if tokens[-1] == END else room  # an end token is never drafted
        for at in range(first, first + count):
            right = at == len(tokens) - 1 and tokens[at] != END and self.right(sequence_id, at)
            self.pool[self._slot(sequence_id, at)] = tokens[at] if right else None
            for pool in self.sliding:
                pool.write(sequence_id, at, tokens[: at + 1] if right else None)
            if right:
                self._output(sequence_id, at, result)
            else:
                self.samples += 1
        if count:
            result.drafted[sequence_id] = count

    def _output(self, sequence_id, at, result):
        """A logprob is pretend too: the token that would follow its position."""
        new = self.admitted[sequence_id]
        last = at == len(self.tokens[sequence_id]) - 1
        if last and not new.samples:
            return
        self.samples += 1
        table = self.tables[sequence_id]
        held = [self.pool[table[each // BLOCK], each % BLOCK] for each in range(at + 1)]
        token = next_token(held, self.salt)
        if new.sampling.logprobs is not None:
            result.logprobs.setdefault(sequence_id, []).append(token)
        if last:
            result.tokens.setdefault(sequence_id, []).append(token)
            self.tokens[sequence_id].append(token)

    def slots(self, group):
        return self.sliding[group - 1].slots if group else self.pool

    def _slot(self, sequence_id, position):
        return self.tables[sequence_id][position // BLOCK], position % BLOCK


class PretendDisk:
    """A worker's side threads. They finish in any order, and `files` may be shared, or lost."""

    def __init__(self, worker, files, pick=None):
        self.worker = worker
        self.files = files  # by model and block name; None is a damaged one
        self.pick = pick or random.Random(0)
        self.pending = []
        self.load_seconds = 0

    def work(self):
        match message := self.pending.pop(self.pick.randrange(len(self.pending))):
            case m.DiskFind(ticket, names):
                return m.DiskFound(self.worker.name, ticket, list(filter(self._has, names)))
            case m.DiskLoad(blocks):
                failed = [name for name, _, block in blocks if not self._load(name, block)]
                size = BLOCK_BYTES * (len(blocks) - len(failed))
                return m.DiskLoaded(self.worker.name, failed, size, self.load_seconds)
        for name in message.spoiled:
            self.files.pop((self.worker.salt, name), None)
        for name, _, block in message.blocks:
            slots = self.worker.slots(name[0])
            self.files[self.worker.salt, name] = [slots[block, at] for at in range(BLOCK)]
        done = message.chain.index(message.blocks[-1][0]) + 1 if message.blocks else 0
        missing = [name for name in message.chain[done:] if not self._has(name)]
        return m.DiskStored(self.worker.name, missing, BLOCK_BYTES * len(message.blocks), 0)

    def spoil(self, count):
        for name in self.pick.sample(list(self.files), min(count, len(self.files))):
            self.files[name] = None
            if self.pick.random() < 0.5:
                del self.files[name]

    def _has(self, name):
        return (self.worker.salt, name) in self.files

    def _load(self, name, block):
        if not (values := self.files.get((self.worker.salt, name))):
            self.files.pop((self.worker.salt, name), None)
        self.worker.slots(name[0]).update({(block, at): v for at, v in enumerate(values or ())})
        return bool(values)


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
        selective=False,
        sliding=(),
        files=None,
    ):
        """`max_idle` is the prefix cache's size, in blocks of group 0. `files` makes a disk."""
        prefix_cache = PrefixCache(1 << 30 if max_idle is None else max_idle * BLOCK_BYTES)
        self.pool = BlockPool(blocks, BLOCK, BLOCK_BYTES, prefix_cache)
        self.cache = make_cache_manager(self.pool, sliding)
        self.tracker = RequestTracker()
        limits = Limits(min(size, tokens), tokens, samples, depth, window)
        gate = GrammarGate(send=None)
        self.scheduler = Scheduler(self.cache, limits, WaitingQueue(AGING), self.tracker, gate)
        self.worker = PretendWorker(right=right, sliding=sliding)
        for pretend, pool in zip(self.worker.sliding, prefix_cache.pools[1:], strict=True):
            pretend.in_use = pool.ref_counts
        self.now = 0.0
        if right:
            self.scheduler.speculation = SpeculationPolicy(
                m.DraftCost(8, cost, selective), 0.5, self.tracker.spec_stats
            )
        self.disk = PretendDisk(self.worker, {} if files is None else files)
        self.tier = None
        if files is not None:
            self.tier = DiskTier(self.scheduler, sliding, self.disk.pending.append)
        self.sent = deque()
        self.steps = []
        self.cached, self.outputs, self.logprobs = {}, {}, {}  # by sequence id
        self.released = Counter()
        self.read = []

    def add(self, *requests, priority=m.NORMAL):
        for each in requests:
            alone = SimpleNamespace(
                id=each.id,
                grammar=None,
                pixels=[],
                priority=priority,
                sequence_requests=[each].copy,
            )
            self.scheduler.waiting.add(*self.tracker.add(alone, self.now).values())
        return self

    def abort(self, name):
        for sequence in list(self.tracker.open.get(name, {}).values()):
            self.scheduler.remove(sequence)
            self.tracker.finish(sequence)

    def schedule(self):
        while step := self.scheduler.schedule(self.now):
            self.sent.append(step)
            self.steps.append(step)
        if self.tier:
            self.tier.flush()
        self._collect()

    def finish_step(self):
        if self.sent:
            output = self.worker.run(self.sent.popleft())
            batch = self.scheduler.update_from_output(output, self.now)
            if self.tier:
                self.tier.on_step(batch, output)
            assert self.worker.samples <= self.scheduler.limits.max_samples
        self._collect()

    def finish_disk_work(self):
        if self.disk.pending:
            self.tier.on_message(self.disk.work())

    def run(self):
        for _ in range(20_000):
            self.schedule()
            if not (self.sent or self.disk.pending):
                return self
            self.finish_step()
            self.finish_disk_work()
        raise AssertionError("no end")

    def _collect(self):
        if outputs := self.tracker.take_outputs():
            for started in outputs.started:
                assert started.request.id not in self.cached
                self.cached[started.request.id] = started.cached_tokens
            for sequence_id, tokens in outputs.tokens.items():
                assert sequence_id in self.cached and not self.released[sequence_id]
                self.outputs.setdefault(sequence_id, []).extend(tokens)
            for sequence_id, logprobs in outputs.logprobs.items():
                self.logprobs.setdefault(sequence_id, []).extend(logprobs)
            self.read += outputs.read
            self.released.update(outputs.released)
