"""Bring a model up on a backend: weights, then a KV pool in the memory that is left."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from minivllm.errors import SettingsError
from minivllm.kernels.batch import Batch, LogitsAdjustment, LogprobsRequest
from minivllm.kernels.interface import Backend, KVPool, Runner
from minivllm.settings import EngineSettings
from minivllm.wire.messages import BatchLimits, Capacity, Manifest, Spawn
from minivllm.worker.models import load_model
from minivllm.worker.pool_size import requested_length, size_pool

STEP_MEMORY = ("a step's working memory", "lower max_batch_tokens or max_batch_size")


class LoadedModel:
    """One model, with the pool, the batch and the runner that it has been given."""

    pool: KVPool
    batch: Batch
    runner: Runner

    def __init__(
        self, manifest: Manifest, vocab_limit: int, settings: EngineSettings, backend: Backend
    ) -> None:
        """No id from `vocab_limit` on is ever drawn."""
        self._model, self._backend = load_model(manifest, settings, backend), backend
        self.precision, self.vocabulary = self._model.precision, manifest.vocab_size
        self.block_bytes = backend.block_bytes(self._model.attention)
        self._context_length = manifest.context_length
        self._allowed = torch.arange(manifest.vocab_size) < vocab_limit
        self._allowed[manifest.missing_tokens] = False

    def init_kv_cache(self, blocks: int, rows: int, sequences: int, length: int) -> None:
        self.pool, self.batch, self.runner = self.trial(blocks, rows, sequences, length)
        warm_up(self.batch, self.runner)

    def trial(
        self, blocks: int, rows: int, sequences: int, length: int
    ) -> tuple[KVPool, Batch, Runner]:
        batch = Batch(rows, sequences, min(length, self._context_length))
        ropes = self._model.ropes(batch.max_length)
        pool = self._backend.kv_pool(self._model.attention, blocks, ropes)
        return pool, batch, self._model.bind(batch, pool, self._allowed)

    def make_room(self, rows: int, sequences: int) -> None:
        old = self.batch
        if sequences > len(old.spans) or rows > len(old.tokens):
            batch = Batch(
                max(rows, len(old.tokens)), max(sequences, len(old.spans)), old.max_length
            )
            self.batch, self.runner = batch, self._model.bind(batch, self.pool, self._allowed)


class LoadedModels:
    def __init__(self, order: Spawn, settings: EngineSettings, backend: Backend) -> None:
        manifest, self._backend = order.manifest, backend
        length = order.max_model_len or requested_length(settings, manifest.context_length)
        with _must_fit("the weights", "use a smaller model or a narrower precision"):
            self.main = LoadedModel(manifest, manifest.vocab_size, settings, backend)
            self.draft = (
                LoadedModel(manifest.draft, manifest.vocab_size, settings, backend)
                if manifest.draft
                else None
            )
        self.models = [self.main, self.draft] if self.draft else [self.main]

        sequences, rows = self._sizes(order.limits)
        with _must_fit(*STEP_MEMORY):
            free = backend.free_memory(
                lambda: [each.trial(1, rows, sequences, length) for each in self.models]
            )
        self.block_bytes = sum(each.block_bytes for each in self.models)
        gpus = torch.cuda.device_count() if backend.gpu_memory() else 1
        self.size = size_pool(
            settings,
            sequences,
            length,
            self.block_bytes,
            free,
            backend.prefix_cache_mb,
            neighbours=-(-order.workers // gpus),
            promised=order.max_model_len is not None,
        )
        with _must_fit("the KV pool", "lower kv_cache_fraction or kv_cache_tokens"):
            for each in self.models:
                each.init_kv_cache(self.size.blocks, rows, sequences, self.size.max_model_len)

    def limit_steps(self, limits: BatchLimits) -> Capacity:
        """Makes more room if these limits need it. No run may be under way."""
        sequences, rows = self._sizes(limits)
        with _must_fit(*STEP_MEMORY):
            for each in self.models:
                each.make_room(rows, sequences)
        return Capacity(sequences, rows, len(self.main.batch.samples))

    def _sizes(self, limits: BatchLimits) -> tuple[int, int]:
        sequences = limits.max_batch_size or self._backend.max_batch_size
        return sequences, limits.max_batch_tokens or max(self._backend.max_batch_tokens, sequences)


def warm_up(batch: Batch, runner: Runner) -> None:
    """So that no request waits for a compiler."""
    batch.add_decode(0, 0, np.zeros(1, np.int32))
    sample, one = batch.add_sample(0, 0, 1, 0), np.ones(1, np.float32)
    batch.adjustment[sample] = LogitsAdjustment(np.zeros(1, np.int32), one, one, None)
    batch.logprob_requests[sample] = LogprobsRequest(1)
    runner.start().wait()


@contextlib.contextmanager
def _must_fit(what: str, fix: str) -> Iterator[None]:
    """cuBLAS, Triton and graphs allocate for themselves, and fail with plain RuntimeErrors."""
    try:
        yield
    except MemoryError:
        raise SettingsError(f"the machine has no room for {what}; {fix}") from None
    except RuntimeError as error:
        if "out of memory" not in str(error) and "ALLOC_FAILED" not in str(error):
            raise
        message = f"the GPU has no room for {what}; {fix}, or stop what else uses it"
        raise SettingsError(message) from None
