"""The ring inside one process: the server's own stages, with a queue in place of the sockets."""

import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from minivllm.api.results import Choice
from minivllm.control.stage import SchedulerStage
from minivllm.errors import MinivllmError, ModelError, RequestError
from minivllm.loader.prepare import prepare
from minivllm.settings import EngineSettings, Settings
from minivllm.tokenizer.detokenizer import DetokenizerStage
from minivllm.tokenizer.tokenizer import TokenizerStage
from minivllm.wire import messages as m
from minivllm.wire.loop import Defer, Stage
from minivllm.worker.snapshots.store import FolderStore
from minivllm.worker.worker import Worker

News = tuple[m.Request, m.OutputDelta | RequestError, bool]  # the flag is set on a request's last


def _without_deadlines(settings: EngineSettings) -> Settings:
    waits: dict[str, Any] = {"batch_window_ms": 0, "queue_timeout_s": sys.float_info.max}
    return Settings.model_construct(**dict(settings) | waits)


class LocalRing:
    """Stands in for the frontend and the executor. Calls from several threads share batches."""

    worker: Worker

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._mail: deque[m.Outgoing] = deque()
        self._for_worker: deque[m.Message] = deque()
        self._listeners: dict[str, deque[m.OutputDelta | m.RequestFailed]] = {}
        self._lock = threading.Lock()
        self._interrupted = False
        self._stages: dict[str, Stage] = {
            m.TOKENIZER: TokenizerStage(settings.max_output_tokens, self._at_once(m.TOKENIZER)),
            m.SCHEDULER: SchedulerStage(_without_deadlines(settings), in_process=True),
            m.DETOKENIZER: DetokenizerStage(self._at_once(m.DETOKENIZER)),
        }
        self._settle()

    def run(self, requests: Iterable[m.Request], at_once: int | None = None) -> Iterator[News]:
        """Takes the next request only when fewer than `at_once` are open."""
        inbox, waiting = deque[m.OutputDelta | m.RequestFailed](), iter(requests)
        left: dict[str, tuple[m.Request, set[int]]] = {}  # each with its unfinished choices
        try:
            while True:
                for request in itertools.islice(waiting, at_once and at_once - len(left)):
                    left[request.id] = (request, set(range(request.choices)))
                    self._listeners[request.id] = inbox
                    self._mail.append((m.TOKENIZER, request))
                if not left:
                    return
                with self._lock:
                    while not inbox:
                        self._turn()
                yield from self._follow(inbox.popleft(), left)
        finally:
            for request, choices in left.values():
                self._close(request, choices)

    def gather(
        self, requests: Iterable[m.Request], at_once: int | None = None
    ) -> Generator[tuple[m.Request, list[Choice] | RequestError]]:
        """Whole results, in the order in which they end."""
        found: dict[str, list[Choice]] = {}
        for request, news, last in self.run(requests, at_once):
            if request.id not in found:
                found[request.id] = [Choice() for _ in range(request.choices)]
            if isinstance(news, m.OutputDelta):
                found[request.id][m.split_sequence_id(news.sequence_id)[1]].add(news)
            if last:
                choices = found.pop(request.id)
                yield request, choices if isinstance(news, m.OutputDelta) else news

    def _follow(
        self, news: m.OutputDelta | m.RequestFailed, left: dict[str, tuple[m.Request, set[int]]]
    ) -> Iterator[News]:
        name, index = (
            m.split_sequence_id(news.sequence_id)
            if isinstance(news, m.OutputDelta)
            else (news.id, 0)
        )
        if name not in left:  # it has failed
            return
        request, choices = left[name]
        if isinstance(news, m.OutputDelta) and news.finish:
            choices.remove(index)
        if last := not choices or isinstance(news, m.RequestFailed):
            self._close(*left.pop(name))
        yield request, news if isinstance(news, m.OutputDelta) else news.error(), last

    def _close(self, request: m.Request, unfinished: set[int]) -> None:
        del self._listeners[request.id]
        if unfinished:
            self._mail.append((m.TOKENIZER, m.Abort(request.id, sorted(unfinished))))

    def _at_once(self, receiver: str) -> Defer:
        def run(job: Callable[[], m.Message]) -> None:
            self._mail.append((receiver, job()))

        return run

    def _turn(self) -> None:
        if self._interrupted:
            raise MinivllmError("an earlier call was interrupted inside a step; make a new LLM")
        self._interrupted = True
        if not self._mail:
            if starting := bool(self._for_worker):
                self.worker.handle(self._for_worker.popleft(), self._at_once(m.SCHEDULER))
            results = self.worker.take_results(wait=not starting)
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
                    self._pass_on(delta)
            case m.RequestFailed(request):
                self._listeners.get(request, deque()).append(message)
            case m.Prepare(_, instance, model, revision):
                manifest = prepare(
                    instance, model, revision, self._settings.state_dir, self._settings.draft_model
                )
                self._mail.append((m.SCHEDULER, m.Prepared(manifest, weight_bytes=0)))
            case m.Spawn():
                store = FolderStore(self._settings.state_dir)
                self.worker = Worker(message, self._settings, store)
                self._mail.append((m.SCHEDULER, self.worker.ready))
            case m.ModelLoaded() | m.Switch():
                self._mail.append((m.TOKENIZER, message))
            case m.Fatal(reason):
                raise ModelError(reason)

    def _pass_on(self, delta: m.OutputDelta) -> None:
        request, index = m.split_sequence_id(delta.sequence_id)
        self._listeners.get(request, deque()).append(delta)
        if delta.finish and delta.finish.early:
            self._mail.append((m.TOKENIZER, m.Abort(request, [index])))
