"""The ring inside one process: the server's own stages, with a queue in place of the sockets."""

import threading
import time
from collections import deque
from collections.abc import Iterator

from minivllm.errors import MinivllmError, RequestError
from minivllm.executor.worker import Worker
from minivllm.model.prepare import prepare
from minivllm.scheduler.stage import SchedulerStage
from minivllm.settings import EngineSettings
from minivllm.tokenizer.detokenizer import DetokenizerStage
from minivllm.tokenizer.tokenizer import TokenizerStage
from minivllm.wire import messages as m
from minivllm.wire.loop import Stage

Piece = tuple[str, int, str, m.Ending | None]  # request, token, text; the last has the ending


class LocalRing:
    """Stands in for the frontend and the executor. Calls from several threads share batches."""

    worker: Worker

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._mail: deque[m.Outgoing] = deque()
        self._steps: deque[m.Step] = deque()
        self._listeners: dict[str, deque[Piece | RequestError]] = {}
        self._lock = threading.Lock()
        self._interrupted = False
        self._stages: dict[str, Stage] = {
            m.TOKENIZER: TokenizerStage(
                settings.max_output_tokens, lambda job: self._mail.append((m.TOKENIZER, job()))
            ),
            m.SCHEDULER: SchedulerStage(settings, window=0, log_batches=False),
            m.DETOKENIZER: DetokenizerStage(),
        }
        self._settle()

    def run(self, requests: list[m.Request]) -> Iterator[Piece]:
        results: deque[Piece | RequestError] = deque()
        unfinished = {request.id for request in requests}
        self._listeners.update(dict.fromkeys(unfinished, results))
        self._mail.extend([(m.TOKENIZER, request) for request in requests])
        try:
            while unfinished:
                with self._lock:
                    while not results:
                        self._turn()
                result = results.popleft()
                if isinstance(result, RequestError):
                    raise result
                if result[3]:
                    unfinished.remove(result[0])
                yield result
        finally:
            for request in requests:
                del self._listeners[request.id]
            self._mail.extend([(m.TOKENIZER, m.Abort(request_id)) for request_id in unfinished])

    def _turn(self) -> None:
        if self._interrupted:
            raise MinivllmError("an earlier call was interrupted inside a step; make a new LLM")
        self._interrupted = True
        if not self._mail:
            if starting := bool(self._steps):
                self.worker.start(self._steps.popleft())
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
            case m.Step():
                self._steps.append(message)
            case m.Deltas():
                self._pass_on(message)
            case m.Refused(request, text, code, param, status):
                error = RequestError(text, code, param, status)
                self._listeners.get(request, deque()).append(error)
            case m.Prepare(_, instance, model, revision):
                manifest = prepare(instance, model, revision, self._settings.state_dir)
                self._mail.append((m.SCHEDULER, m.Prepared(manifest)))
            case m.Spawn():
                self.worker = Worker(message, self._settings)
                self._mail.append((m.SCHEDULER, self.worker.ready))
            case m.ModelLoaded():
                self._mail.append((m.TOKENIZER, message))

    def _pass_on(self, deltas: m.Deltas) -> None:
        last = {request: index for index, (request, _, _) in enumerate(deltas.pieces)}
        for index, (request, token, text) in enumerate(deltas.pieces):
            ending = deltas.endings.get(request) if index == last[request] else None
            self._listeners.get(request, deque()).append((request, token, text, ending))
            if ending and ending.reason == "stop_sequence":
                self._mail.append((m.TOKENIZER, m.Abort(request)))
