"""Find how many workers one scheduler can feed, by simulation.

usage: python -m tools.scale [STEP_MS:BATCH ...]

The scheduler stage, the codec and ZeroMQ's calls are real, and the time that they take moves a
simulated clock. The workers are only a queue and a fixed time for each step.
"""

import heapq
import itertools
import random
import statistics
import sys
import time
from dataclasses import dataclass, field

import zmq

from minivllm.control.stage import SchedulerStage
from minivllm.settings import MAX_WORKERS, Settings
from minivllm.utils import host
from minivllm.utils.logs import configure_logs
from minivllm.wire import codec
from minivllm.wire import messages as m

CASES = ("5:1", "5:32", "10:64", "25:256")
COUNTS = (1, 4, 6, 8, 10, 12, 16, 32, 48, MAX_WORKERS)
PROMPT, OUTPUT = (100, 900), (100, 400)  # tokens
HOP = 0.00025  # seconds from one process to another
HEARTBEAT = 0.5
WARM_STEPS, TIMED_STEPS, ROUNDS = 400, 300, 3
FED = 0.95  # of the time, a worker must have a step to run
MODEL = m.Manifest(1, "pretend", [], [], "", "", {}, 128_000, 8192, [], [], {}, {}, {}, [])


@dataclass
class Pretend:
    free_at: float = 0
    steps: int = 0
    prompts: dict[str, int] = field(default_factory=dict)  # the lengths of those not yet read

    def run(self, name: str, step: m.SchedulerOutput, pick: random.Random) -> m.ModelRunnerOutput:
        self.steps += 1
        self.prompts |= {new.id: len(new.tokens) for new in step.new}
        read = [c.id for c in step.prefills if c.start + c.length == self.prompts[c.id]]
        for sequence_id in read:
            del self.prompts[sequence_id]
        tokens = {each: [pick.randrange(MODEL.vocab_size)] for each in step.decodes + read}
        return m.ModelRunnerOutput(name, step.number, tokens)


class Simulation:
    """Each worker has a full batch of clients, and each sends a request as its last one ends."""

    def __init__(self, workers: int, step_seconds: float, batch: int) -> None:
        self.now = self.scheduling = 0.0
        self.tokens = 0
        self.workers: dict[str, Pretend] = {}
        self._step_seconds = step_seconds
        self._batch = batch
        self._clients = workers * batch
        self._stage = SchedulerStage(Settings(workers=workers, max_batch_size=batch))
        self._due: list[tuple[float, int, bytes]] = []
        self._serial = itertools.count()
        self._pick = random.Random(0)
        self._words = self._pick.choices(range(MODEL.vocab_size), k=1 << 16)
        self._out, self._in = (zmq.Context.instance().socket(zmq.PAIR) for _ in range(2))
        self._out.connect(self._in.bind(f"inproc://{id(self)}.{time.monotonic()}").addr)
        self._beat_at = 0.0

    def run(self, steps: int) -> None:
        end = self.now + steps * self._step_seconds
        while self.now < end:
            frames = []
            while self._due and self._due[0][0] <= self.now:
                frames.append(heapq.heappop(self._due)[2])
            for receiver, message in self._schedule(frames):
                self._receive(receiver, message)
            self._beat()
            self.now = max(self.now, min(self._due[0][0] if self._due else end, end))

    def _schedule(self, frames: list[bytes]) -> list[m.Outgoing]:
        """One turn of the scheduler's loop. Each frame, either way, costs a send and a receive."""
        began = time.thread_time()
        for frame in frames:
            self._stage.handle(codec.decode(self._pass(frame)), self.now)
        outgoing = self._stage.flush(self.now)
        for _, message in outgoing:
            self._pass(codec.encode(message))
        spent = time.thread_time() - began
        self.now += spent
        self.scheduling += spent
        return outgoing

    def _pass(self, frame: bytes) -> bytes:
        self._out.send(frame)
        return self._in.recv()

    def _send(self, message: m.Message, at: float = 0) -> None:
        due = max(at, self.now) + HOP
        heapq.heappush(self._due, (due, next(self._serial), codec.encode(message)))

    def _receive(self, receiver: str, message: m.Message) -> None:
        match message:
            case m.SchedulerOutput():
                worker = self.workers[receiver]
                worker.free_at = max(worker.free_at, self.now + HOP) + self._step_seconds
                self._send(worker.run(receiver, message, self._pick), worker.free_at)
            case m.Outputs():
                self.tokens += len(message.tokens)
                self._admit(len(message.released))
            case m.Prepare():
                self._send(m.Prepared(MODEL, 0))
            case m.Spawn(name):
                self.workers[name] = Pretend()
                blocks = self._batch * 64
                capacity = m.Capacity(self._batch, 4096, self._batch)
                self._send(m.WorkerReady(name, 1, blocks, 32, 1, blocks, 8192, capacity, 2, 120))
            case m.ModelLoaded():
                self._send(message)
            case m.Switch():
                self._send(message)
                self._admit(self._clients)

    def _admit(self, count: int) -> None:
        for _ in range(count):
            start = self._pick.randrange(len(self._words) - PROMPT[1])
            prompt = self._words[start : start + self._pick.randint(*PROMPT)]
            shared = m.SequenceRequest("", 1, [], 0, m.Sampling(1, 0, 1, 0), [], [])
            prompts = [(prompt, self._pick.randint(*OUTPUT), None)]
            request = m.TokenizedRequest(f"req-{next(self._serial):016x}", shared, prompts, 1)
            self._send(m.Admit([request], False))

    def _beat(self) -> None:
        if self.now >= self._beat_at:
            self._beat_at = self.now + HEARTBEAT
            for name, worker in self.workers.items():
                self._send(m.Heartbeat(name, worker.steps))


def measure(workers: int, step_seconds: float, batch: int) -> list[float]:
    """Medians of the workers' busy share, the scheduler's, and tokens a second."""

    def counts() -> tuple[float, ...]:
        steps = sum(worker.steps for worker in world.workers.values())
        return world.now, steps * step_seconds / workers, world.scheduling, world.tokens

    world = Simulation(workers, step_seconds, batch)
    rounds = []
    world.run(WARM_STEPS)
    for _ in range(ROUNDS):
        before = counts()
        world.run(TIMED_STEPS)
        seconds, *grown = (after - then for then, after in zip(before, counts(), strict=True))
        rounds.append([each / seconds for each in grown])
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def report(case: str) -> None:
    step_ms, batch = map(int, case.split(":"))
    print(f"steps of {step_ms} ms and {batch} sequences")
    for workers in COUNTS:
        busy, scheduler, rate = measure(workers, step_ms / 1000, batch)
        shares = f"{busy:.0%} busy, and the scheduler {scheduler:.0%}"
        print(f"  {workers:2} workers: {shares}; {rate:.0f} tokens/s", flush=True)
        if busy < FED:
            return


if __name__ == "__main__":
    if not all(map(str.isdecimal, ":".join(sys.argv[1:] or CASES).split(":"))):
        sys.exit(__doc__)
    configure_logs("warning", "text")
    host.collect_less_often()
    for each in sys.argv[1:] or CASES:
        report(each)
