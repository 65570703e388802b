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
        self._send, self._tickets = send, itertools.count()
        self._entries: dict[str, _Entry] = {}  # by request

    def passes(self, sequence: Sequence) -> bool:
        """The first call for a request orders its grammar."""
        if sequence.grammar is None:
            return True
        if (entry := self._entries.get(sequence.request_id)) is None:
            self._entries[sequence.request_id] = entry = _Entry(next(self._tickets))
            self._send(Compile(sequence.request_id, sequence.grammar, entry.ticket))
        entry.users.add(sequence)
        return entry.compiled

    def on_message(self, answer: Compiled) -> None:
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
