"""The real scheduler stage among pretend processes, with every delivery and delay up to a seed."""

import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

from msgspec.structs import astuple, replace

from minivllm.control.stage import SchedulerStage
from minivllm.settings import Settings
from minivllm.wire import messages as m
from tests.support.simulator import BLOCK, PretendDisk, PretendWorker

POISON = 99  # computing this token kills a worker
CONTEXT = 48
FOREIGN = "foreign"  # a snapshot of this name counts as computed in another way


class Process:
    """A pretend worker process. Its `sent` messages arrive in order, even after it has died."""

    pool_on_host = tables_hold = True
    context = CONTEXT

    def __init__(self, spawn, blocks, sliding, files, pick):
        self.spawn = spawn
        self.name = spawn.child
        self.blocks = blocks
        self.sliding = list(sliding)
        self.model = PretendWorker(spawn.child, spawn.manifest.name, lambda _, at: at % 3, sliding)
        self.disk = PretendDisk(self.model, files, pick)
        self.inbox, self.sent = deque(), deque()
        self.loaded = self.frozen = self.dead = False
        self.grammars, self.adapters = set(), set()
        self.progress = self.neighbours = 0
        self.spare = 1 << 40
        self.most = m.Capacity(0, 0, 0)
        self.numerics = ""

    def capacity(self, limits):
        size = limits.max_batch_size or 4
        asked = m.Capacity(size, limits.max_batch_tokens or 16, max(8, size))
        self.most = m.Capacity(*map(max, astuple(asked), astuple(self.most)))
        return asked

    def adopt(self, adopt):
        model = self.model
        while self.disk.pending:
            self.sent.append(self.disk.work())
        computed = [
            m.Computed(model.tokens[name][:-1], model.tables[name], new.cache_salt, new.adapter, [])
            for name, new in model.admitted.items()
            if self.tables_hold and len(model.tokens.get(name, ())) > len(new.tokens)
        ]
        model.tokens, model.tables, self.grammars = {}, {}, set()
        self.adapters &= set(adopt.adapters)
        self.spawn = replace(self.spawn, limits=adopt.limits)
        if adopt.resize:
            self.blocks, self.context = 2 * self.blocks, CONTEXT
            for group in range(1 + len(self.sliding)):
                model.slots(group).clear()
        self.load()
        self.sent[-1].computed = [] if self.sliding or adopt.resize else computed

    def load(self):
        self.loaded = True
        ready = m.WorkerReady(
            worker=self.name,
            pid=1,
            blocks=self.blocks,
            block_size=BLOCK,
            block_bytes=100,
            prefix_blocks=self.blocks,
            max_model_len=self.context,
            capacity=self.capacity(self.spawn.limits),
            steps_in_flight=2,
            private_bytes=1 << 20,
            spare_bytes=self.spare,
            draft_cost=[None, m.DraftCost(8, 0), m.DraftCost(8, 0, True)][self.spawn.worker_id % 3],
            numerics=self.numerics,
            pool_on_host=self.pool_on_host,
            sliding=self.sliding,
            prefix_bytes=400 * self.blocks if self.sliding else None,
        )
        self.sent.append(ready)

    def handle(self, message, snapshots):
        """Returns the request that kills it, if one does."""
        match message:
            case m.SchedulerOutput():
                self.tables_hold = True
                return self._step(message)
            case m.Adopt():
                self.adopt(message)
            case m.Compile(request, grammar, ticket):
                self.grammars.add(request)
                failure = m.RequestFailed(request, "bad", "invalid_schema", None)
                answer = m.Compiled(self.name, request, ticket, failure)
                answer.failure = failure if grammar.text == "bad" else None
                if grammar.text == "deadly":
                    return request
                self.sent.append(answer)
            case m.Share(workers):
                self.neighbours = workers
            case m.Discard(request):
                self.grammars.remove(request)
            case m.GiveBack(blocks, group):
                self.tables_hold = False
                slots = self.model.slots(group)
                for slot in [slot for slot in slots if slot[0] in blocks]:
                    del slots[slot]
            case m.DiskFind() | m.DiskLoad() | m.DiskStore():
                self.tables_hold = False
                self.disk.pending.append(message)
            case m.WorkerCall(ticket, command):
                self.sent.append(m.CallResult(self.name, ticket, **self._call(command, snapshots)))

    def _step(self, step):
        assert len(step.decodes) + len(step.prefills) <= self.most.sequences
        assert len(step.decodes) + sum(c.length for c in step.prefills) <= self.most.tokens
        for new in step.new:
            assert not new.sampling.guided or new.id.partition("/")[0] in self.grammars
            assert not new.adapter or new.adapter in self.adapters
        result = self.model.run(step)
        used = {self.model.admitted[each].adapter for each in step.decodes}
        assert used <= {"", *self.adapters}
        self.progress += 1
        for chunk in step.prefills:
            if POISON in self.model.tokens[chunk.id][chunk.start : chunk.start + chunk.length]:
                return chunk.id.partition("/")[0]
        self.sent.append(result)

    def _call(self, command, snapshots):
        def pool(key):
            return self.model.slots(m.split_block_key(key)[1])

        model = self.spawn.manifest.name
        if isinstance(command, m.BatchLimits):
            return {"capacity": self.capacity(command)}
        if isinstance(command, m.LoadAdapter):  # its folder's name stands for its files
            adapter = replace(command.adapter, digest=command.adapter.folder)
            if adapter.digest == "/unfit":
                return {"failure": m.RequestFailed("", "it does not fit", "invalid_adapter", None)}
            self.adapters.add(adapter.digest)
            return {"adapter": adapter}
        if isinstance(command, m.UnloadAdapter):
            self.adapters.discard(command.digest)
            return {}
        if isinstance(command, m.SaveBlocks):
            partial = snapshots["partial"] = {} if command.first else snapshots["partial"]
            partial |= {k: [pool(k)[at, slot] for slot in range(BLOCK)] for k, at in command.blocks}
            if command.last:
                snapshots[model, command.name] = partial
            return {}
        if (model, command.name) not in snapshots:
            return {"failure": m.RequestFailed("", "none", "snapshot_not_found", None, 404)}
        saved = snapshots[model, command.name]
        assert command.name != FOREIGN or isinstance(command, m.CheckSnapshot)
        for key, at in getattr(command, "blocks", ()):
            pool(key).update({(at, slot): value for slot, value in enumerate(saved[key])})
        return {"block_keys": list(saved), "must_recompute": command.name == FOREIGN}


class World:
    def __init__(self, seed=0, blocks=32, nodes=(), sliding=(), **settings):
        """`nodes` has the host and the numerics of each worker in turn, as if on Ray."""
        self.nodes = deque(nodes)
        self.random = random.Random(seed)
        self.blocks = blocks
        self.sliding = sliding
        self.now = 100.0
        self.stage = SchedulerStage(Settings(**{"model": "first", "batch_window_ms": 0} | settings))
        self.processes = {}
        self.spawned_at = []
        self.snapshots, self.files = {}, {}
        self.from_tokenizer, self.from_executor, self.to_frontend = deque(), deque(), deque()
        self.can_load = True
        self.stats = None
        self.staged, self.served, self.switches = {}, {}, {}  # by alias
        self.detokenizer_models = set()
        self.hung_up = set()
        self.killers = []
        self.models, self.answers, self.errors = {}, {}, {}  # by request id
        self.sequence_requests, self.started = {}, {}  # by sequence id, as are the next three
        self.released = Counter()
        self.tokens, self.logprobs = defaultdict(list), defaultdict(list)
        self.flush()
        self.run_until(lambda: self.model and not self.from_tokenizer)

    @property
    def model(self):
        return self.served.get("")

    @property
    def living(self):
        return [process for process in self.processes.values() if not process.dead]

    @property
    def cluster(self):
        return self.stage.cluster

    def submit(self, *requests, alias=""):
        for request in requests:
            request.shared.instance = self.served[alias].instance
            self.sequence_requests |= {each.id: each for each in request.sequence_requests()}
            self.models[request.id] = self.served[alias].name
        self.from_tokenizer.append(m.Admit(list(requests), False))

    def admin(self, action, alias="", **fields):
        self.answers[name := f"admin-{len(self.answers)}"] = None
        self.stage.handle(m.Admin(name, action, fields, alias), self.now)
        return name

    def change(self, action, **fields):
        name = self.admin(action, **fields)
        self.run_until(lambda: self.answers[name])
        return self.answers[name]

    def kill(self, process, killer=None):
        if not process.dead:
            process.dead = True
            self.killers.append(killer)
            self.from_executor.append(m.Exited(process.name, f"{process.name} was killed"))

    def run_until(self, condition, seconds=300):
        give_up = self.now + seconds
        while not condition():
            assert self.now < give_up, "no end"
            self.act()

    def finish(self):
        self.run_until(
            lambda: len(self.released) == len(self.sequence_requests) and all(self.answers.values())
        )

    def wait(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end, seconds + 1)

    def act(self):
        """One thing that could happen next happens."""
        queues = [self.from_tokenizer, self.from_executor]
        queues += [process.sent for process in self.processes.values() if process.sent]
        options = [(self._deliver, queue) for queue in queues if queue]
        running = [each for each in self.living if not each.frozen]
        options += [(self._work, each) for each in running if each.inbox or not each.loaded]
        options += [(self._use_disk, each) for each in running if each.disk.pending]
        options += [(self._go_round, self.to_frontend)] * bool(self.to_frontend)
        if options:
            action, subject = self.random.choice(options)
            action(subject)
        self._pass(0.001 if options else 0.5, running)
        if not options or self.random.random() < 0.7:
            self.flush()

    def flush_executor(self):
        while self.from_executor:
            self._deliver(self.from_executor)

    def flush(self):
        for receiver, message in self.stage.flush(self.now):
            assert receiver != m.FRONTEND, message
            assert receiver not in self.hung_up or isinstance(message, m.HangUp), message
            if receiver == m.EXECUTOR:
                self._execute(message)
            elif receiver == m.DETOKENIZER:
                self._detokenize(message)
            elif isinstance(message, m.HangUp):
                self.hung_up.add(receiver)
            else:
                self.processes[receiver].inbox.append(message)

    def _pass(self, seconds, running):
        before, self.now = self.now, self.now + seconds
        for each in running if int(2 * before) != int(2 * self.now) else ():
            if each.loaded and not each.dead:
                each.sent.append(m.Heartbeat(each.name, each.progress, None, each.spare))

    def _deliver(self, queue):
        assert self.stage.handle(queue.popleft(), self.now) == []

    def _work(self, process):
        if process.loaded:
            if killer := process.handle(process.inbox.popleft(), self.snapshots):
                self.kill(process, killer)
        elif self.can_load and process.spawn.manifest.name != "unloadable":
            process.load()
        else:
            self.kill(process, "loading")

    def _use_disk(self, process):
        process.sent.append(process.disk.work())

    def _execute(self, message):
        match message:
            case m.Prepare(child, _, "missing"):
                self.from_executor.append(m.Exited(child, "no such model"))
            case m.Prepare(_, instance, name):
                manifest = SimpleNamespace(instance=instance, name=name, context_length=CONTEXT)
                self.from_executor.append(m.Prepared(manifest, 1 << (50 if name == "huge" else 20)))
            case m.Spawn(child):
                assert child not in self.processes
                self.processes[child] = Process(
                    message, self.blocks, self.sliding, self.files, self.random
                )
                self.spawned_at.append(self.now)
                if self.nodes:
                    host, self.processes[child].numerics = self.nodes.popleft()
                    self.from_executor.append(
                        m.Spawned(child, 1, m.WorkerAddress(host, "", 1, 2, 3))
                    )
                    self.flush_executor()
            case m.Kill(child):
                self.kill(self.processes[child], "the scheduler")

    def _go_round(self, queue):
        match message := queue.popleft():
            case m.ModelLoaded(manifest):
                self.staged[message.alias] = manifest
                message.error = "no tokenizer" if manifest.name == "untokenizable" else None
            case m.Switch():
                self.served[message.alias] = self.staged[message.alias]
                self.switches[message.alias] = message
        self.from_tokenizer.append(message)

    def _detokenize(self, message):
        match message:
            case m.Outputs():
                self._take(message)
            case m.Stats():
                self.stats = message
            case m.Answer(name) | m.RequestFailed(name):
                assert self.answers[name] is None
                self.answers[name] = message
            case m.Unload(instance):
                self.detokenizer_models.discard(instance)
            case m.ModelLoaded(manifest):
                self.detokenizer_models.add(manifest.instance)
                self.to_frontend.append(message)
            case _:
                self.to_frontend.append(message)

    def _take(self, outputs):
        for started in outputs.started:
            assert started.request.id not in self.started
            assert started.request.instance in self.detokenizer_models
            self.started[started.request.id] = (self.now, started.cached_tokens)
        for record, news in ((self.tokens, outputs.tokens), (self.logprobs, outputs.logprobs)):
            for sequence_id, items in news.items():
                assert sequence_id in self.started and sequence_id not in self.released
                record[sequence_id] += items
        for failure in outputs.failed:
            assert failure.id not in self.errors
            self.errors[failure.id] = failure
        self.released.update(outputs.released)
