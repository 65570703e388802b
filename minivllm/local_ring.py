"""The ring inside one process: the server's own stages, with a queue in place of the sockets."""

import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from minivllm.api.results import Choice
from minivllm.control.stage import SchedulerStage
from minivllm.errors import MinivllmError, ModelError, RequestError
from minivllm.loader.budget import local_budget
from minivllm.loader.prepare import prepare
from minivllm.settings import EngineSettings, Settings
from minivllm.tokenizer.detokenizer import DetokenizerStage
from minivllm.tokenizer.tokenizer import TokenizerStage
from minivllm.utils import state
from minivllm.wire import messages as m
from minivllm.wire.loop import Defer, Stage
from minivllm.worker.snapshots.store import FolderStore
from minivllm.worker.worker import Worker

Output = tuple[m.Request, m.OutputDelta | RequestError, bool]  # flagged if the request's last
OPEN_IMAGES = 32  # of one call's requests; each takes megabytes once it is decoded
NO_DEADLINES: dict[str, Any] = {"batch_window_ms": 0, "queue_timeout_s": sys.float_info.max}


class LocalRing:
    """Stands in for the frontend and the executor. Calls from several threads share batches."""

    worker: Worker
    _switch: m.Switch

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        state.use(settings.state_dir, self)
        self._mail: deque[m.Outgoing] = deque()
        self._for_worker: deque[m.Message] = deque()
        self._inboxes: dict[str, deque[tuple[str, int, m.OutputDelta | RequestError]]] = {}
        self._lock = threading.Lock()
        self._interrupted = False
        served = Settings.model_construct(**dict(settings) | NO_DEADLINES)
        self._stages: dict[str, Stage] = {
            m.TOKENIZER: TokenizerStage({"": settings}, self._inline(m.TOKENIZER)),
            m.SCHEDULER: SchedulerStage(served, in_process=True),
            m.DETOKENIZER: DetokenizerStage(self._inline(m.DETOKENIZER)),
        }
        self._settle()
        while not hasattr(self, "_switch"):  # the worker has adapters to load
            self._turn()

    def run(self, requests: Iterable[m.Request], at_once: int | None = None) -> Iterator[Output]:
        """Yield the requests' outputs. The next is taken only if fewer than `at_once` are open."""
        inbox: deque[tuple[str, int, m.OutputDelta | RequestError]] = deque()
        waiting = iter(requests)
        active: dict[str, tuple[m.Request, set[int]]] = {}  # each with its unfinished choices
        images = 0
        try:
            while True:
                while len(active) != at_once and images < OPEN_IMAGES:
                    if not (request := next(waiting, None)):
                        break
                    images += len(request.images)
                    active[request.id] = (request, set(range(request.choices)))
                    self._inboxes[request.id] = inbox
                    self._switch.bind(request)
                    self._mail.append((m.TOKENIZER, request))
                if not active:
                    return
                with self._lock:
                    while not inbox:
                        self._turn()
                request_id, index, output = inbox.popleft()
                if request_id in active:  # else the request has failed
                    request, unfinished = active[request_id]
                    if isinstance(output, m.OutputDelta) and output.finish:
                        unfinished.remove(index)
                    if last := not unfinished or isinstance(output, RequestError):
                        self._close(*active.pop(request_id))
                        images -= len(request.images)
                    yield request, output, last
        finally:
            for request, unfinished in active.values():
                self._close(request, unfinished)

    def gather(
        self, requests: Iterable[m.Request], at_once: int | None = None
    ) -> Generator[tuple[m.Request, list[Choice] | RequestError]]:
        """Yield each request with its whole result, in the order in which they end."""
        found: dict[str, list[Choice]] = {}
        for request, output, last in self.run(requests, at_once):
            if request.id not in found:
                found[request.id] = [Choice() for _ in range(request.choices)]
            if isinstance(output, m.OutputDelta):
                found[request.id][m.split_sequence_id(output.sequence_id)[1]].add(output)
            if last:
                choices = found.pop(request.id)
                yield request, choices if isinstance(output, m.OutputDelta) else output

    def _close(self, request: m.Request, unfinished: set[int]) -> None:
        del self._inboxes[request.id]
        if unfinished:
            self._mail.append((m.TOKENIZER, m.Abort(request.id, sorted(unfinished))))

    def _inline(self, receiver: str) -> Defer:
        return lambda work: self._mail.append((receiver, work()))

    def _turn(self) -> None:
        if self._interrupted:
            raise MinivllmError("an earlier call was interrupted inside a step; make a new LLM")
        self._interrupted = True
        if not self._mail:
            if starting := bool(self._for_worker):
                self.worker.handle(self._for_worker.popleft(), self._inline(m.SCHEDULER))
            results = self.worker.model_runner.take_results(wait=not starting)
            self._mail.extend([(m.SCHEDULER, result) for result in results])
        self._settle()
        self._interrupted = False

    def _settle(self) -> None:
        """Deliver messages until only the worker has anything to do."""
        while True:
            while self._mail:
                self._deliver(*self._mail.popleft())
            for stage in self._stages.values():
                self._mail.extend(stage.flush(time.monotonic()))
            if not self._mail:
                return

    def _deliver(self, receiver: str, message: m.Message) -> None:
        if receiver in self._stages:
            self._mail.extend(self._stages[receiver].handle(message, time.monotonic()))
            return
        match message:
            case _ if receiver not in (m.FRONTEND, m.EXECUTOR):
                self._for_worker.append(message)
            case m.Deltas(_, deltas):
                for delta in deltas:
                    request_id, index = m.split_sequence_id(delta.sequence_id)
                    self._inboxes.get(request_id, deque()).append((request_id, index, delta))
                    if delta.finish and delta.finish.early:
                        self._mail.append((m.TOKENIZER, m.Abort(request_id, [index])))
            case m.RequestFailed(request_id):
                self._inboxes.get(request_id, deque()).append((request_id, 0, message.error()))
            case m.Prepare(_, instance, model, revision):
                settings = self._settings
                draft, budget = settings.draft_model, local_budget(settings)
                manifest = prepare(
                    instance, model, revision, settings.state_dir, draft, budget, settings.pooling
                )
                self._mail.append((m.SCHEDULER, m.Prepared(manifest, weight_bytes=0)))
            case m.Spawn():
                store = FolderStore(self._settings.state_dir)
                self.worker = Worker(message, self._settings, store)
                self._mail.append((m.SCHEDULER, self.worker.ready))
            case m.ModelLoaded():
                self._mail.append((m.TOKENIZER, message))
            case m.Switch():
                self._switch = message
                self._mail.append((m.TOKENIZER, message))
            case m.Fatal(reason):
                raise ModelError(reason)
