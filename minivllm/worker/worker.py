"""The worker: it holds the weights and the KV pool, and does what the scheduler sends."""

import functools
import os
import time

import psutil

from minivllm.errors import RequestError, SettingsError
from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.loader.digests import fingerprint
from minivllm.loader.formats.safetensors_files import weight_bytes
from minivllm.settings import EngineSettings
from minivllm.utils import host
from minivllm.utils.logs import log
from minivllm.wire import messages as m
from minivllm.wire.loop import Defer
from minivllm.worker.devices import choose_backend
from minivllm.worker.loading import LoadedModels
from minivllm.worker.model_runner import ModelRunner
from minivllm.worker.sampling.grammars import Grammars
from minivllm.worker.snapshots.file_format import Header
from minivllm.worker.snapshots.store import SnapshotStore
from minivllm.worker.snapshots.transfer import Snapshots
from minivllm.worker.speculation.draft import DraftModelProposer
from minivllm.worker.speculation.ngram import NgramProposer
from minivllm.worker.speculation.proposal import Proposer

STAY_LEAN = 30.0  # seconds after giving memory back in which none is touched ahead of need


class Worker:
    def __init__(self, order: m.Spawn, settings: EngineSettings, store: SnapshotStore) -> None:
        began, self.name, self._settings = time.monotonic(), order.child, settings
        self.backend = choose_backend(settings, order.worker_id)
        self._share_cores(order.workers)
        self.loaded = LoadedModels(order, settings, self.backend)
        self.grammars = Grammars(order.manifest)
        self._proposer = self._choose_proposer()
        self.model_runner = ModelRunner(
            self.name, self.loaded.main, self.backend, self.grammars, order.manifest, self._proposer
        )
        self._snapshots = self._open_snapshots(order, store)
        self._answers: list[m.Message] = []
        self._lean_until = 0.0
        self.ready = self._describe(order)
        log.info(
            "model loaded",
            worker=self.name,
            model=order.manifest.name,
            on=self.backend.describe(),
            kv_pool_tokens=self.ready.blocks * BLOCK_SIZE,
            max_model_len=self.ready.max_model_len,
            seconds=round(time.monotonic() - began, 1),
        )

    def handle(self, message: m.Message, defer: Defer) -> None:
        """What a deferred job returns is for the scheduler."""
        match message:
            case m.SchedulerOutput():
                self.model_runner.execute_model(message)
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
            case m.WorkerCall(command=m.BatchLimits()):
                self.model_runner.collect()
                self._answers.append(self._do(message))
            case m.WorkerCall(command=order):
                if isinstance(order, m.LoadBlocks):  # or `idle` would write over them
                    self.model_runner.mark_used([block for _, block in order.blocks])
                defer(lambda: self._do(message))
            case _:
                raise TypeError(f"a worker cannot handle {type(message).__name__}")

    def take_results(self, wait: bool = False) -> list[m.Message]:
        """For the scheduler. With `wait`, the oldest step is waited for."""
        answers, self._answers = self._answers, []
        return [*self.model_runner.take_results(wait), *answers]

    def heartbeat(self) -> m.Heartbeat:
        """Any thread may call it."""
        progress = (
            sum(each.runner.progress() for each in self.loaded.models) + self.model_runner.progress
        )
        return m.Heartbeat(
            self.name, progress, self.backend.gpu_memory(), self.backend.spare_memory()
        )

    def idle(self) -> bool:
        """Do a little of the work that a later step would have to do. False if there is none."""
        lean = time.monotonic() < self._lean_until
        return not lean and self.loaded.main.pool.prefault(self.model_runner.blocks_used)

    def _choose_proposer(self) -> Proposer | None:
        if self.loaded.draft:
            return DraftModelProposer(self.loaded.draft)
        return NgramProposer() if self._settings.speculation == "ngram" else None

    def _draft_cost(self, model: m.Manifest) -> m.DraftCost:
        """A decode reads every weight once, so a draft costs by its size."""
        precision = self.loaded.main.precision
        draft = weight_bytes(model.draft, precision) if model.draft else 0
        return m.DraftCost(
            self.backend.cheap_rows, draft / (weight_bytes(model, precision) - draft)
        )

    def _give_back(self, blocks: list[int]) -> None:
        for each in self.loaded.models:
            each.pool.give_back(blocks)
        if self._proposer:
            self._proposer.forget(blocks)
        self._lean_until = time.monotonic() + STAY_LEAN

    def _share_cores(self, workers: int) -> None:
        self.backend.use_threads(self._settings.threads or max(1, host.usable_cores() // workers))

    def _do(self, call: m.WorkerCall) -> m.CallResult:
        done = m.CallResult(self.name, call.ticket)
        try:
            if isinstance(call.command, m.BatchLimits):
                done.capacity = self.loaded.limit_steps(call.command)
            else:
                done.hash_inputs = self._snapshots.run(call.command)
        except SettingsError as error:
            done.failure = m.RequestFailed("", str(error), "insufficient_memory", None, 409)
        except RequestError as error:
            done.failure = m.RequestFailed.because("", error)
        return done

    def _open_snapshots(self, order: m.Spawn, store: SnapshotStore) -> Snapshots:
        model, loaded = order.manifest, self.loaded.main
        made_by = (fingerprint(model), loaded.precision, self.backend.numerics())
        header = Header(model.name, *made_by, BLOCK_SIZE, loaded.block_bytes)
        return Snapshots(store, header, loaded.pool.block)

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
            steps_in_flight=self.backend.steps_in_flight,
            step_patience=self.backend.step_patience,
            private_bytes=memory.rss - getattr(memory, "shared", 0),
            spare_bytes=self.backend.spare_memory(),
            draft_cost=self._draft_cost(order.manifest) if self._proposer else None,
            numerics=self.backend.numerics(),
            pool_on_host=self.backend.spare_memory() is not None,
        )
