"""The worker: it holds the weights and the KV pool, and does what the scheduler sends."""

import functools
import os
import time

import psutil
from msgspec.structs import replace

from minivllm.errors import RequestError, SettingsError
from minivllm.kernels import device_memory
from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.interface import MAX_RUNS
from minivllm.loader.digests import fingerprint
from minivllm.loader.sizes import decode_bytes
from minivllm.settings import EngineSettings
from minivllm.utils import host
from minivllm.utils.logs import log
from minivllm.wire import messages as m
from minivllm.wire.loop import Defer
from minivllm.worker.adapter_files import AdapterFiles
from minivllm.worker.adapters import Adapters
from minivllm.worker.devices import choose_backend
from minivllm.worker.disk.cache import DiskCache
from minivllm.worker.disk.folder import BlockFolder
from minivllm.worker.image_encoder import ImageEncoder
from minivllm.worker.loading import LoadedModels
from minivllm.worker.model_runner import ModelRunner
from minivllm.worker.sampling.grammars import Grammars
from minivllm.worker.snapshots.file_format import Header
from minivllm.worker.snapshots.store import SnapshotStore
from minivllm.worker.snapshots.transfer import Snapshots
from minivllm.worker.speculation.draft import DraftModelProposer
from minivllm.worker.speculation.method import choose_speculation
from minivllm.worker.speculation.ngram import NgramProposer
from minivllm.worker.speculation.proposal import Proposer
from minivllm.worker.speculation.self_draft import SelfDraftProposer

PREFAULT_PAUSE = 30.0  # seconds after giving memory back in which none is touched ahead of need


class Worker:
    def __init__(self, spawn: m.Spawn, settings: EngineSettings, store: SnapshotStore) -> None:
        began = time.monotonic()
        self.name = spawn.child
        self._settings = settings
        self.backend = choose_backend(settings, spawn.worker_id)
        self._images = ImageEncoder(spawn.manifest, settings, self.backend.place)
        self._share_cores(spawn.workers)
        speculation = choose_speculation(spawn.manifest, settings, self.backend)
        self.loaded = LoadedModels(spawn, settings, self.backend, speculation)
        self.grammars = Grammars(spawn.manifest)
        self._proposer = self._choose_proposer()
        self._adapters = Adapters(self.loaded.main)
        self._adapter_files = AdapterFiles(settings.state_dir, fingerprint(spawn.manifest))
        self.model_runner = ModelRunner(
            self.name,
            self.loaded.main,
            self.backend,
            self.grammars,
            spawn.manifest,
            self._proposer,
            self._images.embeddings,
            self._adapters,
        )
        self._snapshots = self._open_snapshots(spawn.manifest, store)
        folder = BlockFolder(settings.state_dir / "prefix-cache", settings.disk_cache_mb << 20)
        self._disk = DiskCache(self.name, folder, self._snapshots.header, self.loaded.main.pools_of)
        self._prefault_from = 0.0
        self.manifest = spawn.manifest
        self._tables_hold = True  # whether only steps have changed the pool since the last step
        self.ready = self._describe(spawn.limits)
        log.info(
            "model loaded",
            worker=self.name,
            model=spawn.manifest.name,
            on=self.backend.describe(),
            numerics=self.ready.numerics,
            kv_pool_tokens=self.ready.blocks * BLOCK_SIZE,
            max_model_len=self.ready.max_model_len,
            seconds=round(time.monotonic() - began, 1),
        )

    def handle(self, message: m.Message, defer: Defer) -> None:
        """Act on a message. What a deferred function returns is sent to the scheduler."""
        if isinstance(message, m.GiveBack | m.DiskLoad | m.WorkerCall):
            self._tables_hold = False  # a sequence may have ended, which only the next step says
        match message:
            case m.SchedulerOutput():
                self._tables_hold = True
                self.model_runner.execute_model(message)
            case m.Compile(request_id, grammar, ticket):
                future = self.grammars.expect(request_id)
                build = functools.partial(self.grammars.compile, request_id, grammar, future)
                defer(lambda: m.Compiled(self.name, request_id, ticket, build()))
            case m.Discard(request_id):
                self.grammars.discard(request_id)
            case m.EncodeImage(digest):
                defer(lambda: m.ImageEncoded(self.name, digest, self._images.encode(message)))
            case m.DropImages(digests):
                self._images.drop(digests)
            case m.Share(workers):
                self._share_cores(workers)
            case m.GiveBack(blocks, group):
                self._give_back(blocks, group)
            case m.DiskFind():
                defer(lambda: self._disk.find(message))
            case m.DiskLoad():
                for (group, _), _, block in message.blocks:  # or `idle` would write over them
                    self.model_runner.mark_used(group, block)
                defer(lambda: self._disk.load(message))
            case m.DiskStore():
                defer(lambda: self._disk.store(message))
            case m.WorkerCall(command=m.BatchLimits() | m.LoadAdapter() | m.UnloadAdapter()):
                self.model_runner.collect()
                self.model_runner.results.append(self._call(message))
            case m.WorkerCall(command=command):
                if isinstance(command, m.LoadBlocks):  # or `idle` would write over them
                    for key, block in command.blocks:
                        self.model_runner.mark_used(m.split_block_key(key)[1], block)
                defer(lambda: self._call(message))
            case _:
                raise TypeError(f"a worker cannot handle {type(message).__name__}")

    def reset(self, adopt: m.Adopt) -> m.WorkerReady:
        """Forget all that a scheduler had set up. No deferred function may be running."""
        computed = self.model_runner.forget_all()
        self.grammars.discard_all()
        self._images.drop(list(self._images.embeddings))
        for digest in self._adapters.digests - {*adopt.adapters}:
            self._adapters.unload(digest)
        if adopt.resize:
            self.loaded.resize_pools(adopt.limits)
            self.model_runner.proposer = self._proposer = self._choose_proposer()
        reusable = self._tables_hold and not (self.ready.sliding or adopt.resize)
        return replace(self._describe(adopt.limits), computed=computed if reusable else [])

    def heartbeat(self) -> m.Heartbeat:
        """Report progress and memory. Any thread may call it."""
        runners = (each.runner for each in self.loaded.models)  # none, while pools are resized
        progress = sum(runner.progress() for runner in filter(None, runners))
        progress += self.model_runner.progress + self._images.progress
        memory = device_memory.gpu_memory(self.backend.place), self.backend.spare_memory()
        return m.Heartbeat(self.name, progress, *memory)

    def idle(self) -> bool:
        """Do a little of the work that a later step would have to do. False if there is none."""
        if time.monotonic() < self._prefault_from:
            return False
        pools = zip(self.loaded.main.pools, self.loaded.main.layout.groups, strict=True)
        return any(pool.prefault(self.model_runner.blocks_used[group]) for pool, group in pools)

    def _choose_proposer(self) -> Proposer | None:
        if draft := self.loaded.draft:
            shares_pool = self.loaded.speculation == "self"
            return SelfDraftProposer(draft) if shares_pool else DraftModelProposer(draft)
        return NgramProposer() if self.loaded.speculation == "ngram" else None

    def _draft_cost(self, model: m.Manifest) -> m.DraftCost:
        """A decode is limited by reading weights, so a draft costs by how many it reads."""
        if not self.loaded.draft:
            return m.DraftCost(self.backend.cheap_rows, 0, selective=True)
        width = self._settings.precision, self._settings.dtype
        draft = decode_bytes(model.draft, *width) if model.draft else decode_bytes(model, "int4")
        return m.DraftCost(self.backend.cheap_rows, draft / decode_bytes(model, *width))

    def _give_back(self, blocks: list[int], group: int) -> None:
        for each in self.loaded.models:
            for pool in each.pools_of(group):
                pool.give_back(blocks)
        if self._proposer and not group:
            self._proposer.forget(blocks)
        self._prefault_from = time.monotonic() + PREFAULT_PAUSE

    def _share_cores(self, workers: int) -> None:
        self._images.threads = self._settings.threads or host.default_threads(workers)
        self.backend.use_threads(self._images.threads)

    def _call(self, call: m.WorkerCall) -> m.CallResult:
        result = m.CallResult(self.name, call.ticket)
        try:
            if isinstance(call.command, m.BatchLimits):
                result.capacity = self.loaded.limit_steps(call.command)
            elif isinstance(call.command, m.LoadAdapter):
                result.adapter = self._load_adapter(call.command.adapter)
            elif isinstance(call.command, m.UnloadAdapter):
                self._adapters.unload(call.command.digest)
                self._adapter_files.drop(call.command.digest)
            elif isinstance(call.command, m.CheckSnapshot):
                result.block_keys, result.must_recompute = self._snapshots.check(call.command.name)
            elif isinstance(call.command, m.SaveBlocks):
                self._snapshots.save(call.command)
            else:
                self._snapshots.load(call.command)
        except SettingsError as error:
            result.failure = m.RequestFailed("", str(error), "insufficient_memory", None, 409)
        except RequestError as error:
            result.failure = m.RequestFailed.from_error("", error)
        return result

    def _load_adapter(self, adapter: m.Adapter) -> m.Adapter:
        copy = self._adapter_files.keep(adapter)
        try:
            self._adapters.load(copy)
        except RequestError:
            self._adapter_files.drop(copy.digest)
            raise
        return replace(adapter, digest=copy.digest)

    def _open_snapshots(self, model: m.Manifest, store: SnapshotStore) -> Snapshots:
        loaded = self.loaded.main
        made_by = (fingerprint(model), loaded.precision, loaded.numerics)
        sliding = [group.block_bytes for group in loaded.layout.sliding]
        header = Header(model.name, *made_by, BLOCK_SIZE, loaded.layout.block_bytes, sliding)
        return Snapshots(store, header, loaded.pools_of, model.vocab_size)

    def _describe(self, limits: m.BatchLimits) -> m.WorkerReady:
        size = self.loaded.size
        memory = psutil.Process().memory_info()
        return m.WorkerReady(
            worker=self.name,
            pid=os.getpid(),
            blocks=size.blocks,
            block_size=BLOCK_SIZE,
            block_bytes=self.loaded.block_bytes,
            prefix_blocks=size.prefix_blocks,
            max_model_len=size.max_model_len,
            capacity=self.loaded.limit_steps(limits),
            steps_in_flight=MAX_RUNS,
            step_patience=self.backend.step_patience,
            private_bytes=memory.rss - getattr(memory, "shared", 0),
            spare_bytes=self.backend.spare_memory(),
            draft_cost=self._draft_cost(self.manifest) if self._proposer else None,
            numerics=self.loaded.main.numerics,
            pool_on_host=self.backend.pool_on_host,
            sliding=size.sliding,
            prefix_bytes=size.prefix_bytes,
        )
