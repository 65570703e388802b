"""The frontend's side of the ring. It knows requests and replies, but no protocol."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

import structlog

from minivllm.errors import RequestError
from minivllm.frontend.reply import PIECE_BYTES, Reply
from minivllm.wire import messages as m

STATS_MAX_AGE = 5.0  # seconds; the scheduler reports every second
BUFFER_BYTES = 64 << 20  # for all replies together
STALL_TIME = 5.0  # seconds that a client over its share may go without reading

log = structlog.get_logger()


class Gateway:
    def __init__(
        self, send: Callable[[str, m.Message], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.model: m.ModelLoaded | None = None
        self.replies: dict[str, Reply] = {}
        self.ready = asyncio.Event()  # set once, when every stage has the model
        self.stopping = False
        self._send, self._clock = send, clock
        self._stats, self._stats_at = m.Stats(False, {}), -math.inf
        self._held_bytes = 0

    def status(self) -> str:
        if self.stopping:
            return "stopping"
        if not self.ready.is_set():
            return "loading"
        fresh = self._clock() - self._stats_at < STATS_MAX_AGE
        return "ok" if fresh and self._stats.serving else "unresponsive"

    def stats(self) -> dict[str, Any]:
        figures = self._stats.figures
        age = {"age_s": round(self._clock() - self._stats_at, 3)} if figures else {}
        return {"status": self.status(), "open_replies": len(self.replies), **figures, **age}

    def submit(self, request: m.Request) -> Reply:
        """The caller must `close` the reply, whatever happens."""
        if self.stopping or not self.ready.is_set():
            raise RequestError(f"the server is {self.status()}", "unavailable", status=503)
        self.replies[request.id] = reply = Reply(request, self._clock())
        self._send(m.TOKENIZER, request)
        return reply

    def take(self, reply: Reply) -> list[str]:
        pieces, reply.pieces = reply.pieces, []
        self._held_bytes -= reply.held_bytes
        reply.held_bytes = 0
        return pieces

    def fail(self, reply: Reply, error: RequestError) -> None:
        if not reply.over:
            reply.error = error
            reply.wake()
            self._send(m.TOKENIZER, m.Abort(reply.request.id))

    def close(self, reply: Reply) -> None:
        self.fail(reply, client_left())
        self.take(reply)
        del self.replies[reply.request.id]
        self._log(reply)

    def handle(self, message: m.Message) -> None:
        match message:
            case m.Deltas():
                self._deliver(message)
            case m.Refused(request, text, code, param, status):
                if reply := self._open(request):
                    reply.error = RequestError(text, code, param, status)
                    reply.wake()
            case m.Stats(serving):
                self._stats, self._stats_at = message, self._clock()
                if serving:
                    self.ready.set()
            case m.ModelLoaded():
                self.model = message
                self._send(m.TOKENIZER, message)
            case _:
                raise TypeError(f"the frontend cannot handle {type(message).__name__}")

    def _open(self, request: str) -> Reply | None:
        reply = self.replies.get(request)
        return None if reply is None or reply.over else reply

    def _deliver(self, deltas: m.Deltas) -> None:
        now = self._clock()
        for request in deltas.started:
            if reply := self._open(request):
                reply.started = True
                reply.wake()
        for request, _, text in deltas.pieces:
            if reply := self._open(request):
                self._hold(reply, text, now)
        for request, ending in deltas.endings.items():
            if reply := self._open(request):
                reply.ending = ending
                if ending.reason == "stop_sequence":  # the scheduler sees no text, so it goes on
                    self._send(m.TOKENIZER, m.Abort(request))
        if self._held_bytes > BUFFER_BYTES:
            self._drop_stalled(now)

    def _hold(self, reply: Reply, text: str, now: float) -> None:
        if not reply.pieces:
            reply.held_since = now
            reply.first_token_at = reply.first_token_at or now
        reply.pieces.append(text)
        reply.held_bytes += PIECE_BYTES + len(text)
        self._held_bytes += PIECE_BYTES + len(text)
        reply.wake()

    def _drop_stalled(self, now: float) -> None:
        share = BUFFER_BYTES / len(self.replies)
        for reply in self.replies.values():
            if reply.held_bytes > share and now - reply.held_since > STALL_TIME:
                self.take(reply)
                reply.ending = None
                self.fail(
                    reply, RequestError("the client stopped reading", "slow_client", status=408)
                )

    def _log(self, reply: Reply) -> None:
        fields: dict[str, Any] = {"request_id": reply.request.id}
        if reply.ending:
            fields |= vars(reply.ending)
        elif reply.error:
            fields |= {"reason": reply.error.code, "error": str(reply.error)}
        if reply.first_token_at:
            fields["first_token_ms"] = round(1000 * (reply.first_token_at - reply.arrived))
        log.info("request", **fields, total_ms=round(1000 * (self._clock() - reply.arrived)))


def client_left() -> RequestError:
    return RequestError("the client left", "disconnected", status=499)
