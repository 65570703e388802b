"""The frontend's side of the ring. The gateway knows requests and replies, but no protocol."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from minivllm.api.results import Choice
from minivllm.api.served import Catalog
from minivllm.errors import RequestError, internal_error
from minivllm.frontend.admission import Admission
from minivllm.frontend.intake import Intake
from minivllm.frontend.keys import Caller, Keys
from minivllm.frontend.models import Models
from minivllm.frontend.outcomes import Outcomes
from minivllm.frontend.recovery import Recovery
from minivllm.frontend.reply import Reply, size_of
from minivllm.settings import Settings
from minivllm.utils.logs import log
from minivllm.wire import messages as m

if TYPE_CHECKING:
    from minivllm.tracing.spans import Spans

STATS_MAX_AGE = 5.0  # seconds; the scheduler reports every second
BUFFER_BYTES = 64 << 20  # for all replies together
WHOLE_REPLY_BYTES = 1 << 30  # for a reply that is not streamed
LARGE_REPLY = 1 << 18  # bytes; a larger one is written out on a thread
STALL_TIME = 5.0  # seconds that a client over its share may go without reading


@dataclass(eq=False)
class Gateway:
    settings: Settings
    send: Callable[[str, m.Message], None]
    clock: Callable[[], float] = time.monotonic
    spans: "Spans | None" = None

    def __post_init__(self) -> None:
        self.models = Models(self.settings, self.send)
        self.keys = Keys(self.settings.api_key, self.settings.keys)
        self.outcomes_of = {alias: Outcomes(self.spans) for alias in self.models.served}
        self.outcomes = self.outcomes_of[""]  # which also counts requests that reach no model
        self.admission = Admission(self.settings.queue_high, self.settings.reopening_depth)
        self.intake = Intake(self.settings.request_memory_mb)
        self.replies: dict[str, Reply] = {}
        self.recovery = Recovery(self.models, self.replies, self.send, self.fail)
        self.ready = asyncio.Event()  # set once, when every stage has the model
        self.stopping = False
        self.latest = m.Stats(False, {})
        self._stats_at = -math.inf
        self._started: dict[str, tuple[Reply, int]] = {}  # each sequence's reply and choice
        self._buffered_bytes = 0

    def status(self) -> str:
        if self.stopping:
            return "stopping"
        if not self.ready.is_set():
            return "loading"
        fresh = self.clock() - self._stats_at < STATS_MAX_AGE
        return "ok" if fresh and self.latest.serving else "unresponsive"

    def queue_is_patient(self) -> bool:
        """Return whether a waiting request will start in the end, however long that takes."""
        return self.status() == "ok" and not self.latest.queue_limited

    def catalog(self, caller: Caller) -> Catalog:
        return self.models.catalog(caller.limits.models)

    def stats(self, caller: Caller | None = None) -> dict[str, Any]:
        figures = self.latest.figures
        age = {"age_s": round(self.clock() - self._stats_at, 3)} if figures else {}
        return {
            "status": self.status(),
            "open_replies": len(self.replies),
            "overloaded": self.admission.shedding,
            "overload_refusals": self.admission.refused,
            "stages": {
                name: {"pid": each.pid, "restarts": each.restarts}
                for name, each in self.recovery.stages.items()
            },
            **figures,
            **age,
            **self._other_models(caller or self.keys.unnamed),
        }

    def _other_models(self, caller: Caller) -> dict[str, Any]:
        usable = {each.alias for each in self.catalog(caller).models}
        others = {
            alias: {"loaded": stats.serving, **stats.figures}
            for alias, stats in self.latest.others.items()
            if alias in usable
        }
        return {"models": others} if others else {}

    def over_limit(self, caller: Caller) -> RequestError | None:
        if error := caller.refusal(self.clock()):
            return error
        return self.admission.refusal() if self.admission.sheds(caller.name) else None

    @contextlib.contextmanager
    def exchange(
        self,
        request: m.TokenizerInput | m.Admin,
        route: str = "",
        headers: Mapping[str, str] = {},
        caller: Caller | None = None,
    ) -> Iterator[Reply]:
        """Submit a request. Leaving the block, for whatever reason, frees the request's work."""
        caller = caller or self.keys.unnamed
        outcomes = self.outcomes_of[request.model]
        if error := self._refusal(request, caller):
            outcomes.refuse(error, request.id)
            raise error
        adapter = request.adapter if isinstance(request, m.Request) else ""
        reply = Reply(request, self.clock(), caller)
        outcomes.begin(reply, route, headers)
        self.replies[request.id] = reply
        self.admission.count(request.id, reply.queued, reply.n, caller.name)
        try:
            with catch_bugs(request.id):
                caller.begin(request)
                if not isinstance(request, m.Admin):
                    self.models.bind(request)
                self.recovery.submit(reply)
                yield reply
        except RequestError as raised:
            self.fail(reply, raised)
            reply.error = raised  # even if every choice had finished
            raise
        finally:
            self.fail(reply, client_left())
            self.admission.count(request.id, 0, caller=caller.name)
            caller.end(self.clock())
            self.take(reply)
            self.recovery.forget(reply)
            del self.replies[request.id]
            for sequence_id in reply.started:
                del self._started[sequence_id]
            outcomes.end(reply, adapter or self.models.served[request.model].name, self.clock())

    def take(self, reply: Reply) -> list[tuple[int, m.OutputDelta]]:
        deltas, reply.deltas = reply.deltas, []
        self._buffered_bytes -= reply.buffered_bytes
        reply.taken_bytes += reply.buffered_bytes
        reply.buffered_bytes = 0
        return deltas

    async def deltas(self, reply: Reply) -> AsyncIterator[tuple[int, m.OutputDelta]]:
        """Yield each delta with its choice. An error is raised after the deltas before it."""
        while reply.deltas or not reply.over:
            if not reply.deltas:
                await reply.change()
            for each in self.take(reply):
                yield each
        if reply.error:
            raise reply.error

    async def gather(self, reply: Reply) -> list[Choice]:
        choices = [Choice() for _ in range(reply.choices)]
        async for index, delta in self.deltas(reply):
            choices[index].add(delta)
            if reply.taken_bytes > WHOLE_REPLY_BYTES:
                why = f"the reply passed {WHOLE_REPLY_BYTES >> 20} MB; stream it, or ask for less"
                self.fail(reply, RequestError(why, "reply_too_large", status=413))
        return choices

    def fail(self, reply: Reply, error: RequestError) -> None:
        if not reply.over:
            reply.error = error
            if not self.models.withdraw(reply.request):
                self.send(m.TOKENIZER, m.Abort(reply.request.id, reply.unfinished()))
            self._end(reply)

    def handle(self, message: m.Message) -> None:
        if isinstance(message, m.Hello):
            self.recovery.on_hello(message, self.latest, self.clock())
        elif isinstance(message, m.Epoch):
            self.recovery.on_epoch(message)
        elif not self.recovery.epoch:  # else it is from before the marker, and will come again
            self._take_in(message)
        self.recovery.advance(self.clock())

    def _end(self, reply: Reply) -> None:
        reply.over = True
        reply.wake()
        self.models.release(reply.request)

    def _take_in(self, message: m.Message) -> None:
        match message:
            case m.Deltas():
                self._deliver(message)
            case m.RequestFailed(request_id):
                for each in (request_id, *self.models.end_opening(request_id)):
                    if reply := self._open(each):
                        self.fail(reply, message.error())
            case m.Answer(request_id, content):
                self.models.end_opening(request_id)
                if reply := self._open(request_id):
                    reply.answer = content
                    self._end(reply)
            case m.Stats(serving):
                self.latest = message
                self.models.on_stats(message)
                self._stats_at = self.clock()
                if config := message.figures.get("config"):
                    self.admission.set_marks(config["queue_high"], config["queue_low"])
                if serving:
                    self.ready.set()
            case m.CacheMiss():
                log.debug("cache miss", **asdict(message))
            case m.ModelLoaded():
                self.models.on_loaded(message)
            case m.Switch():
                self.models.on_switch(message)
            case _:
                raise TypeError(f"the frontend cannot handle {type(message).__name__}")

    def _refusal(self, request: m.TokenizerInput | m.Admin, caller: Caller) -> RequestError | None:
        if self.stopping or not self.ready.is_set():
            return RequestError(f"the server is {self.status()}", "unavailable", status=503)
        return None if isinstance(request, m.Admin) else self.over_limit(caller)

    def _open(self, request_id: str) -> Reply | None:
        reply = self.replies.get(request_id)
        return None if reply is None or reply.over else reply

    def _deliver(self, deltas: m.Deltas) -> None:
        now = self.clock()
        self.recovery.on_deltas(deltas, now)
        for sequence_id, prompt_tokens in deltas.started.items():
            request_id, index = m.split_sequence_id(sequence_id)
            if reply := self._open(request_id):
                self._started[sequence_id] = (reply, index)
                reply.started[sequence_id] = m.Progress(deltas.cached.get(sequence_id, 0))
                reply.queued -= 1
                self.admission.count(request_id, reply.queued, reply.n, reply.caller.name)
                if not index % reply.n:
                    reply.prompt_tokens += prompt_tokens
                    reply.cached_tokens += deltas.cached.get(sequence_id, 0)
                    self.outcomes_of[reply.request.model].prompt_tokens += prompt_tokens
                    reply.caller.prompt_tokens += prompt_tokens
                reply.wake()
        for delta in deltas.items:
            reply, index = self._started.get(delta.sequence_id) or (None, 0)
            if reply and not reply.over:
                self._buffer(reply, index, delta, now)
        if self._buffered_bytes > BUFFER_BYTES:
            self._drop_stalled(now)

    def _buffer(self, reply: Reply, index: int, delta: m.OutputDelta, now: float) -> None:
        if not reply.deltas:
            reply.buffered_since = now
            reply.wake()
        if delta.token is not None:
            self.outcomes_of[reply.request.model].token(reply, index, now)
            reply.caller.generation_tokens += 1
            reply.started[delta.sequence_id].tokens.append(delta.token)
        elif delta.logprobs:
            reply.started[delta.sequence_id].prompt_logprobs += len(delta.logprobs)
        reply.deltas.append((index, delta))
        reply.buffered_bytes += (size := size_of(delta))
        self._buffered_bytes += size
        if delta.finish:
            reply.finishes[index] = delta.finish
            if delta.finish.early:
                self.send(m.TOKENIZER, m.Abort(reply.request.id, [index]))
            if len(reply.finishes) == reply.choices:
                self._end(reply)

    def _drop_stalled(self, now: float) -> None:
        share = BUFFER_BYTES / len(self.replies)
        for reply in self.replies.values():
            if reply.buffered_bytes > share and now - reply.buffered_since > STALL_TIME:
                self.take(reply)
                reply.over = False  # even a finished reply has now lost deltas
                error = RequestError("the client stopped reading", "slow_client", status=408)
                self.fail(reply, error)


@contextlib.contextmanager
def catch_bugs(request_id: str) -> Iterator[None]:
    """Log an unexpected exception with its traceback, and raise that request's 500 instead."""
    try:
        yield
    except (RequestError, asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # a panic in pydantic's Rust is no Exception
        log.exception("unexpected error", request_id=request_id)
        raise internal_error() from None


def client_left() -> RequestError:
    return RequestError("the client left", "disconnected", status=499)
