"""Carry the open requests over the loss of any stage, by sending them again in a new epoch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from minivllm.errors import RequestError
from minivllm.frontend.models import Models
from minivllm.frontend.reply import Reply
from minivllm.utils.logs import log
from minivllm.wire import messages as m

SUSPECT_AFTER = 2  # losses of a stage with a request in the ring, and no progress in between
MAX_LOSSES_ON_TRIAL = 2  # more of them, while it was the only request that had made none
MAX_LOSSES = 8  # in a row, with nothing served in between
STEADY_AFTER = 10.0  # seconds without a loss that also end such a row
QUEUED_AFTER = 1.0  # seconds from admission, after which one that has not started is just waiting
REPEAT_AFTER = 0.4  # seconds; a marker can be lost with a stage's socket


@dataclass(eq=False)
class Recovery:
    models: Models
    replies: Mapping[str, Reply]
    send: Callable[[str, m.Message], None]
    fail: Callable[[Reply, RequestError], None]

    def __post_init__(self) -> None:
        self.stages: dict[str, m.Hello] = {}
        self.epoch: m.Epoch | None = None  # while it is on its way round
        self.failure: str | None = None  # why the server must stop
        self._losses = 0  # in a row
        self._lost_at = self._sent_at = -math.inf
        self._sent: dict[str, int] = {}  # requests in this epoch, each with its progress then
        self._admitted: dict[str, float] = {}  # those that the scheduler has taken, and when
        self._line: dict[str, Reply] = {}  # those that have yet to be sent
        self._on_trial: Reply | None = None

    def submit(self, reply: Reply) -> None:
        if self.epoch or self._line or self._on_trial:
            self._line[reply.request.id] = reply
        else:
            self._send(reply)

    def forget(self, reply: Reply) -> None:
        self._sent.pop(reply.request.id, None)
        self._line.pop(reply.request.id, None)
        self._admitted.pop(reply.request.id, None)

    def on_deltas(self, deltas: m.Deltas, now: float) -> None:
        self._losses = 0
        for name, tokenized in deltas.admitted.items():
            if reply := self.replies.get(name):
                reply.tokenized = tokenized or reply.tokenized
                self._admitted[name] = now

    def on_hello(self, hello: m.Hello, stats: m.Stats, now: float) -> None:
        self.stages[hello.stage] = hello
        if not hello.restarts:
            return
        log.error("lost a stage", stage=hello.stage, cause=hello.cause, restarts=hello.restarts)
        self._losses = self._losses + 1 if now - self._lost_at < STEADY_AFTER else 1
        self._lost_at = now
        if self._losses >= MAX_LOSSES:
            row = f"{self._losses} losses in a row with nothing served"
            self.failure = f"the {hello.stage} keeps dying: it {hello.cause}, the last of {row}"
        if hello.stage != m.EXECUTOR:  # which no request reaches
            self._blame(hello, stats, now)
        self._sent.clear()
        self._admitted.clear()
        self._on_trial = None
        self._line = {name: reply for name, reply in self.replies.items() if not reply.over}
        restarts = dict.fromkeys(m.STAGES, 0) | {n: h.restarts for n, h in self.stages.items()}
        self.epoch = m.Epoch(restarts, *self.models.begin_epoch(), stats.live_settings)
        self._sent_at = -math.inf

    def on_epoch(self, epoch: m.Epoch) -> None:
        if self.epoch and epoch.number == self.epoch.number:
            self.epoch = None
            self._line = dict(sorted(self._line.items(), key=lambda each: _rank(each[1])))
            log.info("the ring is whole again", open_requests=len(self._line))

    def advance(self, now: float) -> None:
        """Send what can be sent. While any request is suspect, they go one at a time."""
        if self.epoch:
            if now - self._sent_at >= REPEAT_AFTER:
                self._sent_at = now
                self.send(m.TOKENIZER, self.epoch)
            return
        if self._on_trial and self._is_stuck(self._on_trial, now):
            return
        self._on_trial = None
        suspects = any(reply.losses >= SUSPECT_AFTER for reply in self._line.values())
        while self._line and not self._on_trial:
            reply = self._line.pop(next(iter(self._line)))
            if not reply.over:
                self._send(reply)
                self._on_trial = reply if suspects and not reply.is_admin else None

    def _send(self, reply: Reply) -> None:
        self._sent[reply.request.id] = reply.progress()
        if isinstance(reply.request, m.Admin):
            self.send(m.SCHEDULER, reply.request)
        elif reply.tokenized:
            self.send(m.TOKENIZER, reply.resume())
        else:
            self.models.submit(reply.request)

    def _is_stuck(self, reply: Reply, now: float) -> bool:
        """A request that only waits in the queue is not."""
        waited = now - self._admitted.get(reply.request.id, math.inf)
        is_queued = waited >= QUEUED_AFTER and not reply.started
        return (
            not (reply.over or is_queued) and self._sent.get(reply.request.id) == reply.progress()
        )

    def _blame(self, hello: m.Hello, stats: m.Stats, now: float) -> None:
        for reply in [self.replies[name] for name in self._sent if not self.replies[name].is_admin]:
            has_workers = stats.others.get(reply.request.model, stats).serving
            is_past_it = hello.stage == m.TOKENIZER and reply.tokenized
            if is_past_it or (reply.request.id in self._admitted and not has_workers):
                continue
            if not self._is_stuck(reply, now):
                reply.losses = 0
            elif reply.losses < SUSPECT_AFTER or reply is self._on_trial:
                reply.losses += 1
            if reply.losses >= SUSPECT_AFTER + MAX_LOSSES_ON_TRIAL:
                message = f"the {hello.stage} {hello.cause} on this request, {reply.losses} times"
                self.fail(reply, RequestError(message, "request_failed", status=500))
                self._losses = 0


def _rank(reply: Reply) -> int:
    """Streams that were going well are sent first, then the suspects, and then the rest."""
    return 1 if reply.losses >= SUSPECT_AFTER else 0 if reply.started else 2
