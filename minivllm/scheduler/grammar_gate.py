"""Hold a sequence back until its worker has compiled its grammar, so no step waits for that."""

import itertools
from dataclasses import dataclass, field

from minivllm.scheduler.sequence import Sequence
from minivllm.wire.loop import Tell
from minivllm.wire.messages import Compile, Compiled, Discard


@dataclass
class _Entry:
    ticket: int  # a request can leave a worker and come back while an old answer is on its way
    compiled: bool = False
    users: set[Sequence] = field(default_factory=set)


class GrammarGate:
    def __init__(self, tell: Tell) -> None:
        self._tell, self._tickets = tell, itertools.count()
        self._entries: dict[str, _Entry] = {}  # by request

    def passes(self, sequence: Sequence) -> bool:
        """The first call for a request orders its grammar."""
        if sequence.grammar is None:
            return True
        if (entry := self._entries.get(sequence.request)) is None:
            self._entries[sequence.request] = entry = _Entry(next(self._tickets))
            self._tell(Compile(sequence.request, sequence.grammar, entry.ticket))
        entry.users.add(sequence)
        return entry.compiled

    def hear(self, answer: Compiled) -> None:
        entry = self._entries.get(answer.request)
        if entry and entry.ticket == answer.ticket:
            entry.compiled = True

    def release(self, sequence: Sequence) -> None:
        if entry := self._entries.get(sequence.request):
            entry.users.discard(sequence)
            if not entry.users:
                del self._entries[sequence.request]
                self._tell(Discard(sequence.request))

    def compiling(self) -> set[Sequence]:
        return {user for e in self._entries.values() if not e.compiled for user in e.users}
