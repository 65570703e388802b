"""Hold a request back until its worker has compiled its grammar, so that no step waits for that."""

from minivllm.wire.messages import Compile, Discard
from minivllm.wire.parts import Grammar, Message, Task, request_of


class GrammarGate:
    def __init__(self) -> None:
        self.held: dict[str, Task] = {}
        self.orders: list[Message] = []  # for the worker
        self._users: dict[str, int] = {}  # by request: its jobs that have not been released

    def hold(self, task: Task, grammar: Grammar) -> None:
        self.held[task.id] = task
        self.orders.append(Compile(task.id, grammar))

    def let_through(self, request: str) -> Task | None:
        if task := self.held.pop(request, None):
            self._users[request] = len(task.prompts) * task.n
        return task

    def drop(self, request: str) -> None:
        if self.held.pop(request, None):
            self.orders.append(Discard(request))

    def release(self, job: str) -> None:
        if (request := request_of(job)[0]) in self._users:
            self._users[request] -= 1
            if not self._users[request]:
                del self._users[request]
                self.orders.append(Discard(request))
