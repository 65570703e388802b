"""The real gateway and all four real stages, with pretend workers, on a network that a seed runs.

A killed stage takes some of the messages to it and from it along. The rest arrive late.
"""

import contextlib
import functools
import random
from collections import defaultdict, deque
from unittest import mock

from tokenizers import Tokenizer, models, pre_tokenizers

from minivllm.control.stage import SchedulerStage
from minivllm.executor.stage import ExecutorStage
from minivllm.frontend.gateway import Gateway
from minivllm.settings import Settings
from minivllm.supervisor import SUPERVISED
from minivllm.tokenizer import encoders
from minivllm.tokenizer.detokenizer import DetokenizerStage
from minivllm.tokenizer.encoder import Encoder
from minivllm.tokenizer.tokenizer import TokenizerStage
from minivllm.wire import codec
from minivllm.wire import messages as m
from minivllm.wire.epochs import InEpochs
from minivllm.wire.transport import Fence
from tests.support.world import CONTEXT, Process

WORDS = [chr(ord("a") + token) for token in range(23)] + ["deadly"]
DEADLY = len(WORDS) - 1  # a prompt with this token kills the stage that `Ring.allergic` names


def write_tokenizer(path):
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(path))
    return str(path)


def manifest(name, instance, tokenizer_file):
    decoder = {"architecture": "pretend", "hidden_size": 1}
    sampling = {"temperature": 0, "top_k": 0, "top_p": 1}
    files = (["a.safetensors"], [], "", tokenizer_file)
    return m.Manifest(
        instance, name, *files, decoder, len(WORDS), CONTEXT, [], [], sampling, {}, {}, []
    )


@functools.cache
def _encoder(instance, tokenizer_file):
    """Learning a template takes longer than all else in a run."""
    return Encoder(m.ModelLoaded(manifest("", instance, tokenizer_file), CONTEXT), None)


def _cached_encoder(loaded, *_):
    return _encoder(loaded.manifest.instance, loaded.manifest.tokenizer_file)


class Child:
    """A child of the executor: a preparer, or a pretend worker."""

    def __init__(self, ring, launch, _environment):
        self.ring, self.launch, self.name = ring, launch, launch.child
        assert self.name not in ring.children
        ring.children[self.name] = self
        self.fence = Fence()
        is_worker = isinstance(launch, m.Spawn)
        self.process = is_worker and Process(launch, 40, ring.sliding, {}, ring.random)

    def start(self):
        return m.Spawned(self.name, 1)

    def wait(self):
        """The ring itself tells the executor of an exit."""

    def kill(self, reason="it was killed"):
        if self.ring.children.get(self.name) is self:
            del self.ring.children[self.name]
            self.ring.cut_off(self.name)
            self.ring.exits.append((self.name, m.Exited(self.name, reason)))

    def work(self):
        if not self.process:
            made = manifest(self.launch.model, self.launch.instance, self.ring.tokenizer_file)
            self.ring.send(self.name, m.SCHEDULER, m.Prepared(made, 1))
            del self.ring.children[self.name]
            self.ring.exits.append((self.name, m.Exited(self.name, "")))
        else:
            self.process.load()
            self.send_results()

    def send_results(self):
        while self.process.sent:
            if isinstance(result := self.process.sent.popleft(), m.ModelRunnerOutput):
                scored = result.logprobs.items()
                result.logprobs = {name: [(t / 2, [], []) for t in each] for name, each in scored}
            self.ring.send(self.name, m.SCHEDULER, result)


class Ring:
    def __init__(self, seed, tokenizer_file, sliding=(), **settings):
        self.random = random.Random(seed)
        self.tokenizer_file, self.sliding = tokenizer_file, sliding
        self.settings = Settings(model="first", batch_window_ms=0, **settings)
        self.now = 100_000.0
        self.edges = defaultdict(deque)  # by sender, its restarts, and receiver
        self.restarts = dict.fromkeys(SUPERVISED, 0)
        self.stages, self.cores, self.fences, self.children = {}, {}, {m.FRONTEND: Fence()}, {}
        self.jobs = defaultdict(list)  # of each stage's threads
        self.exits = []  # that the executor has yet to notice
        self.allergic = None
        self.gateway = Gateway(self.settings, functools.partial(self.send, m.FRONTEND), self.clock)
        self.exchanges = {}

    def __enter__(self):
        self._patches = contextlib.ExitStack()
        child = functools.partial(Child, self)
        self._patches.enter_context(mock.patch("minivllm.executor.stage.Process", child))
        self._patches.enter_context(mock.patch.object(encoders, "Encoder", _cached_encoder))
        for name in SUPERVISED:
            self._start(name)
        return self

    def __exit__(self, *_):
        for exchange in self.exchanges.values():
            exchange.close()
        self._patches.close()

    def clock(self):
        return self.now

    @property
    def workers(self):
        return [child for child in self.children.values() if child.process]

    def submit(self, request):
        self.exchanges[request.id] = stack = contextlib.ExitStack()
        return stack.enter_context(self.gateway.exchange(request))

    def leave(self, reply):
        self.exchanges.pop(reply.request.id).close()

    def send(self, sender, receiver, message):
        if not isinstance(message, m.HangUp):
            edge = (sender, self.restarts.get(sender, 0), receiver)
            self.edges[edge].append(codec.encode(message))

    def kill(self, name):
        if self.stages.pop(name, None):
            self.cut_off(name)
            self.jobs[name].clear()
            self.restarts[name] += 1
            if name == m.EXECUTOR:
                for child in list(self.children.values()):
                    child.kill()
                self.exits.clear()

    def cut_off(self, name):
        """A queue is lost whole once neither of its ends is there."""
        alive = {m.FRONTEND, *self.stages, *self.children}
        for (sender, restarts, receiver), queue in self.edges.items():
            if name in (sender, receiver):
                sends = sender in alive and restarts == self.restarts.get(sender, 0)
                kept = self.random.randint(0, len(queue)) if sends or receiver in alive else 0
                while len(queue) > kept:
                    queue.pop() if sender == name else queue.popleft()

    def run_until(self, condition, seconds=200):
        give_up = self.now + seconds
        while not condition():
            assert self.now < give_up, "no end"
            self.act()

    def wait(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end, seconds + 1)

    def act(self):
        """One thing that could happen next happens."""
        options = [(self._deliver, e) for e, q in self.edges.items() if q and self._listens(e[2])]
        options += [(self._run_job, name) for name, jobs in self.jobs.items() if jobs]
        options += [(Child.work, c) for c in self.children.values() if not self._listens(c.name)]
        if self.exits and not self.jobs[m.EXECUTOR]:
            options.append((self._notice_exit, None))
        if not options or self.random.random() < 0.1:  # a start takes longer than a message
            options += [(self._start, name) for name in SUPERVISED if name not in self.stages]
        if options:
            action, subject = self.random.choice(options)
            action(subject)
        self._pass(0.001 if options else 0.25)
        for name in list(self.stages) if not options or self.random.random() < 0.5 else ():
            self._send_all(name, self.stages[name].flush(self.now))

    def _listens(self, name):
        child = self.children.get(name)
        return (
            name == m.FRONTEND
            or name in self.stages
            or bool(child and child.process and child.process.loaded)
        )

    def _pass(self, seconds):
        before, self.now = self.now, self.now + seconds
        if int(2 * before) != int(2 * self.now):
            self.gateway.recovery.advance(self.now)
            for each in filter(lambda child: child.process.loaded, self.workers):
                beat = m.Heartbeat(each.name, each.process.progress, None, each.process.spare)
                self.send(each.name, m.SCHEDULER, beat)

    def _start(self, name):
        restarts, defer = self.restarts[name], self.jobs[name].append
        by_alias = {alias: self.settings.of_model(alias) for alias in ("", *self.settings.models)}
        self.cores[name] = {
            m.TOKENIZER: lambda: TokenizerStage(by_alias, defer),
            m.SCHEDULER: lambda: SchedulerStage(self.settings, restarts=restarts),
            m.EXECUTOR: lambda: ExecutorStage({}, mock.Mock(), defer),
            m.DETOKENIZER: lambda: DetokenizerStage(defer),
        }[name]()
        self.stages[name] = InEpochs(self.cores[name], name, restarts)
        self.fences[name] = Fence()
        self.send(name, m.FRONTEND, m.Hello(name, 1, 1, restarts, "was killed"))

    def _run_job(self, name):
        jobs = self.jobs[name]
        if result := jobs.pop(self.random.randrange(len(jobs)))():
            self.send(name, name, result)

    def _notice_exit(self, _):
        if not self.edges[m.EXECUTOR, self.restarts[m.EXECUTOR], m.EXECUTOR]:  # after `Spawned`
            self.send(m.EXECUTOR, m.EXECUTOR, self.exits.pop(0)[1])

    def _deliver(self, edge):
        sender, restarts, receiver = edge
        message = codec.decode(self.edges[edge].popleft())
        child = self.children.get(receiver)
        if sender == receiver and restarts != self.restarts[sender]:
            return  # a process's own queue ends with it
        if not (child.fence if child else self.fences[receiver]).admits(sender, restarts):
            return
        if child:
            child.process.handle(message, {})
            child.send_results()
        elif receiver == m.FRONTEND:
            assert not isinstance(message, m.Fatal), message
            self.gateway.handle(message)
        elif receiver == self.allergic and _is_deadly(message):
            self.kill(receiver)
        else:
            self._send_all(receiver, self.stages[receiver].handle(message, self.now))

    def _send_all(self, sender, outgoing):
        for receiver, message in outgoing:
            self.send(sender, receiver, message)


def _is_deadly(message):
    match message:
        case m.Request(prompts=prompts):
            return DEADLY in prompts[0]
        case m.Admit(requests):
            return any(DEADLY in each.prompts[0][0] for each in requests)
        case m.Resume(request=request):
            return DEADLY in codec.decode(request).prompts[0][0]
        case m.Outputs(started):
            return any(DEADLY in each.request.prompt for each in started)
