"""Hold a sequence back until its worker has compiled its grammar, so no step waits for that."""

import itertools
from dataclasses import dataclass, field

from minivllm.scheduler.sequence import Sequence
from minivllm.wire.loop import Send
from minivllm.wire.messages import Compile, Compiled, Discard


@dataclass
class _Entry:
    ticket: int  # a request can leave a worker and come back while an old answer is on its way
    compiled: bool = False
    users: set[Sequence] = field(default_factory=set)


class GrammarGate:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._tickets = itertools.count()
        self._entries: dict[str, _Entry] = {}  # by request id

    def is_ready(self, sequence: Sequence) -> bool:
        """Return whether the grammar is compiled. A request's first call sends it to the worker."""
        if sequence.grammar is None:
            return True
        if (entry := self._entries.get(sequence.request_id)) is None:
            self._entries[sequence.request_id] = entry = _Entry(next(self._tickets))
            self._send(Compile(sequence.request_id, sequence.grammar, entry.ticket))
        entry.users.add(sequence)
        return entry.compiled

    def on_compiled(self, answer: Compiled) -> None:
        entry = self._entries.get(answer.request)
        if entry and entry.ticket == answer.ticket:
            entry.compiled = True

    def release(self, sequence: Sequence) -> None:
        if entry := self._entries.get(sequence.request_id):
            entry.users.discard(sequence)
            if not entry.users:
                del self._entries[sequence.request_id]
                self._send(Discard(sequence.request_id))

    def compiling(self) -> set[Sequence]:
        return {user for e in self._entries.values() if not e.compiled for user in e.users}
