"""The worker: it holds the weights and the KV pool, and does what the scheduler sends."""

import functools
import os
import time

import psutil
import structlog

from minivllm import host
from minivllm.errors import RequestError, SettingsError
from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.model.digests import fingerprint
from minivllm.model.sizes import weight_bytes
from minivllm.settings import EngineSettings
from minivllm.wire import messages as m
from minivllm.wire.loop import Defer
from minivllm.wire.parts import Manifest, Message
from minivllm.worker.devices import choose_kernels
from minivllm.worker.grammars import Grammars
from minivllm.worker.loading import Loaded
from minivllm.worker.shelf import Shelf
from minivllm.worker.snapshot_file import Header
from minivllm.worker.snapshots import Snapshots
from minivllm.worker.speculation.draft import DraftGuesser
from minivllm.worker.speculation.guess import Guesser
from minivllm.worker.speculation.ngram import NgramGuesser
from minivllm.worker.stepper import Stepper

STAY_LEAN = 30.0  # seconds after giving memory back in which none is touched ahead of need

log = structlog.get_logger()


class Worker:
    def __init__(self, order: m.Spawn, settings: EngineSettings, shelf: Shelf) -> None:
        began, self.name, self._settings = time.monotonic(), order.child, settings
        self.kernels = choose_kernels(settings, order.worker_id)
        self._share_cores(order.workers)
        self.loaded = Loaded(order, settings, self.kernels)
        self.grammars = Grammars(order.manifest)
        self._guesser = self._choose_guesser()
        self.stepper = Stepper(
            self.name, self.loaded.main, self.kernels, self.grammars, order.manifest, self._guesser
        )
        self._snapshots = self._open_snapshots(order, shelf)
        self._answers: list[Message] = []
        self._lean_until = 0.0
        self.ready = self._describe(order)
        log.info(
            "model loaded",
            worker=self.name,
            model=order.manifest.name,
            on=self.kernels.describe(),
            kv_pool_tokens=self.ready.blocks * BLOCK_SIZE,
            max_model_len=self.ready.max_model_len,
            seconds=round(time.monotonic() - began, 1),
        )

    def handle(self, message: Message, defer: Defer) -> None:
        """What a deferred job returns is for the scheduler."""
        match message:
            case m.Step():
                self.stepper.start(message)
            case m.Compile(request, grammar, ticket):
                job = functools.partial(
                    self.grammars.compile, request, grammar, self.grammars.expect(request)
                )
                defer(lambda: m.Compiled(self.name, request, ticket, job()))
            case m.Discard(request):
                self.grammars.discard(request)
            case m.Share(workers):
                self._share_cores(workers)
            case m.GiveBack(blocks):
                self._give_back(blocks)
            case m.Chore(order=m.BatchLimits()):
                self.stepper.land()
                self._answers.append(self._do(message))
            case m.Chore(order=order):
                if isinstance(order, m.LoadBlocks):  # or `idle` would write over them
                    self.stepper.note_use([block for _, block in order.blocks])
                defer(lambda: self._do(message))
            case _:
                raise TypeError(f"a worker cannot handle {type(message).__name__}")

    def take_results(self, wait: bool = False) -> list[Message]:
        """For the scheduler. With `wait`, the oldest step is waited for."""
        answers, self._answers = self._answers, []
        return [*self.stepper.take_results(wait), *answers]

    def heartbeat(self) -> m.Heartbeat:
        """Any thread may call it."""
        progress = (
            sum(each.runner.progress() for each in self.loaded.models) + self.stepper.progress
        )
        return m.Heartbeat(
            self.name, progress, self.kernels.gpu_memory(), self.kernels.spare_memory()
        )

    def idle(self) -> bool:
        """Do a little of the work that a later step would have to do. False if there is none."""
        lean = time.monotonic() < self._lean_until
        return not lean and self.kernels.warm_pool(self.loaded.main.pool, self.stepper.blocks_used)

    def _choose_guesser(self) -> Guesser | None:
        if self.loaded.draft:
            return DraftGuesser(self.loaded.draft)
        return NgramGuesser() if self._settings.speculation == "ngram" else None

    def _guessing(self, model: Manifest) -> m.Guessing:
        """A decode reads every weight once, so a draft costs by its size."""
        precision = self.loaded.main.precision
        draft = weight_bytes(model.draft, precision) if model.draft else 0
        return m.Guessing(self.kernels.cheap_rows, draft / (weight_bytes(model, precision) - draft))

    def _give_back(self, blocks: list[int]) -> None:
        for each in self.loaded.models:
            self.kernels.give_back(each.pool, blocks)
        if self._guesser:
            self._guesser.forget(blocks)
        self._lean_until = time.monotonic() + STAY_LEAN

    def _share_cores(self, workers: int) -> None:
        self.kernels.use_threads(self._settings.threads or max(1, host.usable_cores() // workers))

    def _do(self, chore: m.Chore) -> m.Done:
        done = m.Done(self.name, chore.ticket)
        try:
            if isinstance(chore.order, m.BatchLimits):
                done.capacity = self.loaded.limit_steps(chore.order)
            else:
                done.recipes = self._snapshots.do(chore.order)
        except SettingsError as error:
            done.refused = m.Refused("", str(error), "insufficient_memory", None, 409)
        except RequestError as error:
            done.refused = m.Refused.because("", error)
        return done

    def _open_snapshots(self, order: m.Spawn, shelf: Shelf) -> Snapshots:
        model, loaded = order.manifest, self.loaded.main
        made_by = (fingerprint(model), loaded.precision, self.kernels.numerics())
        header = Header(model.name, *made_by, BLOCK_SIZE, loaded.block_bytes)
        block = functools.partial(self.kernels.pool_block, loaded.pool)
        return Snapshots(shelf, header, block)

    def _describe(self, order: m.Spawn) -> m.WorkerReady:
        size, memory = self.loaded.size, psutil.Process().memory_info()
        return m.WorkerReady(
            worker=self.name,
            pid=os.getpid(),
            blocks=size.blocks,
            block_size=BLOCK_SIZE,
            block_bytes=self.loaded.block_bytes,
            prefix_blocks=size.prefix_blocks,
            max_model_len=size.max_model_len,
            capacity=self.loaded.limit_steps(order.limits),
            steps_in_flight=self.kernels.steps_in_flight,
            step_patience=self.kernels.step_patience,
            private_bytes=memory.rss - getattr(memory, "shared", 0),
            spare_bytes=self.kernels.spare_memory(),
            guessing=self._guessing(order.manifest) if self._guesser else None,
            numerics=self.kernels.numerics(),
        )
