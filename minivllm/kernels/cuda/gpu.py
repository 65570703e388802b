"""Pinned memory, events and CUDA graph capture, for a real GPU and for Triton's interpreter."""

import functools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
import triton
from torch import Tensor

from minivllm.utils.nvidia import driver_version

Work = Callable[[], object]


@dataclass(frozen=True)
class Ticket:
    """A handle on submitted work, like a CUDA event."""

    done: Callable[[], bool]
    wait: Callable[[], float]  # returns the seconds that the device spent


class Device(Protocol):
    name: str
    place: torch.device
    sm_count: int  # streaming multiprocessors
    architecture: int  # 80 for sm_80
    total_bytes: int
    has_bf16: bool
    identity: str | None  # the card and its driver; None if there is nothing for a self-check

    def pinned(self, words: int) -> Tensor:
        """Return zeroed int32 host memory that the device can copy without the host waiting."""

    def submit(self, work: Work) -> Ticket:
        """Queue what `work` launches, behind all that was submitted before."""

    def synchronize(self) -> None:
        """Wait for all that was launched, and raise its error if it had one."""

    def capture(self, works: list[Work]) -> list[Work]:
        """Capture a graph of each, and return the replays. They share memory: largest first."""


@dataclass(frozen=True, eq=False)
class Replay:
    """A graph, which keeps the stream of its capture from being given to other graphs."""

    graph: torch.cuda.CUDAGraph
    stream: torch.cuda.Stream

    def __call__(self) -> None:
        self.graph.replay()


class Gpu:
    has_bf16 = True
    _replays: ClassVar = weakref.WeakSet[Replay]()  # torch's streams are the whole process's

    def __init__(self, place: torch.device) -> None:
        properties = torch.cuda.get_device_properties(place)
        self.name = f"{place} ({properties.name})"
        self.place = place
        self.sm_count: int = properties.multi_processor_count
        self.architecture: int = 10 * properties.major + properties.minor
        self.total_bytes: int = properties.total_memory
        self.identity: str | None = f"{properties.name} {properties.uuid} {driver_version()}"
        # By default cuBLAS may add up the parts of a split product in 16 bits.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def pinned(self, words: int) -> Tensor:
        with torch.cuda.device(self.place):
            return torch.zeros(words, dtype=torch.int32, pin_memory=True)

    def submit(self, work: Work) -> Ticket:
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(self.place):  # Triton launches on the thread's current device
            began.record()
            work()
            ended.record()

        def wait() -> float:
            ended.synchronize()
            return float(began.elapsed_time(ended)) / 1000

        return Ticket(ended.query, wait)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.place)

    def capture(self, works: list[Work]) -> list[Work]:
        pool = torch.cuda.graph_pool_handle()
        stream = self._unused_stream()
        replays: list[Work] = []
        with torch.cuda.device(self.place):
            for work in works:
                torch.cuda.synchronize()
                with torch.cuda.stream(stream):
                    work()  # compiling, and cuBLAS setting itself up, cannot be captured
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    work()
                replays.append(replay := Replay(graph, stream))
                self._replays.add(replay)
        return replays

    def _unused_stream(self) -> torch.cuda.Stream:
        """Destroying a graph frees the cuBLAS workspace of its stream (pytorch/pytorch#193402).

        So only graphs that end together may share one. torch deals its few streams out in turn.
        """
        taken = {replay.stream for replay in self._replays}
        for _ in range(len(taken) + 1):
            if (stream := torch.cuda.Stream(self.place)) not in taken:
                return stream
        raise RuntimeError("each of torch's CUDA streams has graphs already")


class Interpreter:
    """With TRITON_INTERPRET=1 the kernels run in numpy, slowly, on tensors in host memory."""

    name = "Triton's interpreter on the CPU"
    place = torch.device("cpu")
    sm_count = 2
    architecture = 0
    total_bytes = 0
    has_bf16 = False
    identity: str | None = None

    def __init__(self) -> None:
        if triton.__version__.startswith("3.6."):
            _mend_loop_bounds()

    def pinned(self, words: int) -> Tensor:
        return torch.zeros(words, dtype=torch.int32)

    def submit(self, work: Work) -> Ticket:
        began = time.perf_counter()
        work()
        seconds = time.perf_counter() - began
        return Ticket(lambda: True, lambda: seconds)

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    def capture(self, works: list[Work]) -> list[Work]:
        return works


@functools.cache
def _mend_loop_bounds() -> None:
    """Triton 3.6's interpreter calls `int` on an array of one number, which numpy now refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_more(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_more
