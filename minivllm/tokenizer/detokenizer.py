"""The detokenizer stage, which alone decides a reply's finish reason and token counts."""

from collections.abc import Callable
from typing import TypeVar

from minivllm.tokenizer.cache_misses import RecentPrompts
from minivllm.tokenizer.deltas import DeltaWriter
from minivllm.tokenizer.faults import report_bug, try_loading
from minivllm.tokenizer.token_bytes import TokenBytes
from minivllm.utils.logs import log
from minivllm.wire import codec
from minivllm.wire import messages as m
from minivllm.wire.loop import Defer, Stage

T = TypeVar("T")


class DetokenizerStage(Stage):
    """A bug fails one request. The frontend aborts its choices, as after any `RequestFailed`."""

    def __init__(self, defer: Defer) -> None:
        self._defer = defer
        self._token_bytes: dict[int, TokenBytes] = {}  # by model instance
        self._labels: dict[int, list[str]] = {}  # likewise, for classifiers
        self._known: dict[int, m.ModelLoaded] = {}  # a restarted stage loads these when it must
        self._writers: dict[str, DeltaWriter | None] = {}  # by sequence; None after a bug
        self._failed: set[str] = set()  # requests that met a bug, until they are released
        self._failures: list[m.RequestFailed] = []  # not yet sent
        self._recent = RecentPrompts()

    def begin_epoch(self, epoch: m.Epoch) -> None:
        self._writers.clear()
        self._failed.clear()
        self._known = {each.manifest.instance: each for each in epoch.models}

    def handle(self, message: m.Message, now: float) -> list[m.Outgoing]:
        match message:
            case m.Outputs():
                return [(m.FRONTEND, each) for each in self._on_outputs(message)]
            case m.ModelLoaded():
                self._defer(lambda: try_loading(message, self._load))
                return []
            case m.Staged(loaded):
                return [(m.FRONTEND, loaded)]
            case m.Unload(instance):
                self._token_bytes.pop(instance, None)
                self._labels.pop(instance, None)
                return []
            case m.RequestFailed() | m.Stats() | m.Switch() | m.Answer() | m.Epoch():
                return [(m.FRONTEND, message)]
        return super().handle(message, now)

    def _load(self, loaded: m.ModelLoaded) -> None:
        self._token_bytes[loaded.manifest.instance] = TokenBytes(loaded.manifest.tokenizer_file)
        if classifier := loaded.manifest.pooler.classifier:
            self._labels[loaded.manifest.instance] = classifier.labels

    def _on_outputs(self, outputs: m.Outputs) -> list[m.Message]:
        new = [each for each in outputs.started if not each.progress]
        started = {each.request.id: len(each.request.prompt) for each in new}
        deltas = [delta for each in outputs.started for delta in self._start(each)]
        deltas += self._write(DeltaWriter.add_logprobs, outputs.logprobs)
        deltas += self._write(DeltaWriter.add_tokens, outputs.tokens)
        deltas += self._write(DeltaWriter.finish_without_tokens, outputs.read)
        self._check(deltas)
        for sequence_id in outputs.released:
            self._writers.pop(sequence_id, None)
        if self._failed:
            started = {each: n for each, n in started.items() if not self._has_failed(each)}
            deltas = [delta for delta in deltas if not self._has_failed(delta.sequence_id)]
            self._failed &= {m.split_sequence_id(each)[0] for each in self._writers}
        failures, self._failures = self._failures, []
        cached = {
            each.request.id: each.cached_tokens
            for each in outputs.started
            if each.cached_tokens and each.request.id in started
        }
        news = started or deltas or outputs.admitted
        batch = [m.Deltas(started, deltas, cached, outputs.admitted)] if news else []
        misses = filter(None, map(self._explain, new))
        return [*misses, *batch, *failures, *outputs.failed]

    def _explain(self, started: m.Started) -> m.CacheMiss | None:
        try:
            return self._recent.explain(started, self._token_bytes[started.request.instance])
        except Exception:  # the reply does not depend on it
            log.exception("cannot explain a cache miss", sequence_id=started.request.id)
            return None

    def _start(self, started: m.Started) -> list[m.OutputDelta]:
        request = started.request
        try:
            if request.instance not in self._token_bytes:
                self._load(self._known[request.instance])
            labels = self._labels.get(request.instance, ())
            writer = DeltaWriter(started, self._token_bytes[request.instance], labels)
            self._writers[request.id] = writer
            echo = writer.echo()
            if started.progress:
                writer.replay(started.progress)
            return [] if started.progress else echo
        except BaseException as error:
            self._writers[request.id] = None
            self._fail(request.id, error)
            return []

    def _write(
        self, method: Callable[[DeltaWriter, T], list[m.OutputDelta]], inputs: dict[str, T]
    ) -> list[m.OutputDelta]:
        deltas = []
        for sequence_id, value in inputs.items():
            try:
                if writer := self._writers[sequence_id]:
                    deltas += method(writer, value)
            except BaseException as error:
                self._fail(sequence_id, error)
        return deltas

    def _check(self, deltas: list[m.OutputDelta]) -> None:
        """Fail the requests whose deltas cannot be sent. A sound batch costs one check."""
        try:
            codec.check(m.Deltas({}, deltas))
        except Exception as error:
            if len(deltas) == 1:
                return self._fail(deltas[0].sequence_id, error)
            for delta in deltas:
                self._check([delta])

    def _has_failed(self, sequence_id: str) -> bool:
        return m.split_sequence_id(sequence_id)[0] in self._failed

    def _fail(self, sequence_id: str, error: BaseException) -> None:
        request_id, _ = m.split_sequence_id(sequence_id)
        if request_id not in self._failed:
            self._failures.append(report_bug(request_id, error))
            self._failed.add(request_id)
        if sequence_id in self._writers:
            self._writers[sequence_id] = None
