"""An interpreter with a GPU's two awkward habits.

Work runs only when the host waits for it, so inputs that were overwritten too soon are seen. And a
graph repeats the very calls that were captured, so a value that the host baked in is seen too.
"""

import contextlib
from collections import deque
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from minivllm.kernels.cuda.gpu import Interpreter, Ticket


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        assert isinstance(result, torch.Tensor), f"{operator} would make the host wait"
        if not operator.is_view:
            self.calls.append(lambda: result.copy_(operator(*args, **kwargs or {})))
        return result


def record(work):
    launch = InterpretedFunction.run

    def note(*args, **options):
        recorder.calls.append(lambda: launch(*args, **options))

    with mock.patch.object(InterpretedFunction, "run", note), Recorder() as recorder:
        work()
    return lambda: [call() for call in recorder.calls]


class StrictDevice(Interpreter):
    def __init__(self):
        self.queue, self.deepest = deque(), 0

    def submit(self, work):
        self.queue.append(work)
        self.deepest = max(self.deepest, len(self.queue))

        def wait():
            while work in self.queue:
                self.queue.popleft()()
            return 0.0

        return Ticket(lambda: work not in self.queue, wait)

    def capture(self, works):
        return [record(work) for work in works]


@contextlib.contextmanager
def strict_device():
    """The device of the next engine that is made."""
    with mock.patch("minivllm.kernels.cuda.gpu.Interpreter", return_value=StrictDevice()) as made:
        yield made.return_value
