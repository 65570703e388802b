"""Bring a model up on a backend: weights, then KV pools in the memory that is left."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from minivllm.errors import SettingsError
from minivllm.kernels.batch import Batch, LogitsAdjustment, LogprobsRequest
from minivllm.kernels.cache_spec import AttentionSpec, CacheGroup, cache_groups
from minivllm.kernels.device_memory import is_out_of_memory
from minivllm.kernels.interface import Backend, CheckedModel, KVPool, Runner
from minivllm.loader.load import load_model, load_model_heads
from minivllm.settings import EngineSettings
from minivllm.wire.messages import BatchLimits, Capacity, Manifest, Spawn
from minivllm.worker.cache_layout import SCRATCH_BLOCKS, CacheLayout
from minivllm.worker.pool_size import PoolSize, size_pool
from minivllm.worker.step_size import step_sizes

HOST_PREFIX_CACHE_MB = 2048  # the default; the memory of a CPU machine is not ours alone
STEP_MEMORY = ("a step's working memory", "lower max_batch_tokens or max_batch_size")


class LoadedModel:
    """One model, with the pools, the batch and the runner that it has been given."""

    pools: list[KVPool]
    scratch_blocks: range  # of the recurrent pool, if there is one
    batch: Batch
    runner: Runner

    def __init__(
        self,
        manifest: Manifest,
        vocab_limit: int,
        settings: EngineSettings,
        backend: Backend,
        lay_out: Callable[[list[CacheGroup], list[int]], CacheLayout] = CacheLayout.of_model,
    ) -> None:
        """No id from `vocab_limit` on is ever sampled."""
        self._model = load_model(manifest, settings, backend)
        self._backend = backend
        self.heads = load_model_heads(manifest, settings)
        self.ops = backend.ops
        self.linears = self._model.linears
        self.precision = self._model.precision
        self.vocabulary = manifest.vocab_size
        self.kv_dtype = kv_dtype = backend.kv_dtype(settings.kv_dtype, self.precision)
        specs = self._model.cache_specs
        pools = cache_groups(
            [replace(s, dtype=kv_dtype) if isinstance(s, AttentionSpec) else s for s in specs]
        )
        self.layout = lay_out(pools, list(map(backend.block_bytes, pools)))
        self._shapes = f"{manifest.decoder} {manifest.weight_digests} {self.precision} {pools}"
        self._context_length = manifest.context_length
        self._is_encoder = manifest.pooler.bidirectional
        self._allowed = torch.arange(manifest.vocab_size) < vocab_limit
        self._allowed[manifest.missing_tokens] = False

    @property
    def numerics(self) -> str:
        return self._backend.numerics(self.precision, self.kv_dtype)

    def self_check(self, sizes: tuple[int, int, int], state_dir: Path) -> dict[str, str] | None:
        """`sizes` are a step's rows and sequences, and a sequence's length."""
        rows, sequences, length = sizes
        sizes = rows, sequences, min(length, self._context_length)
        model = self._shapes, self._model.bind, self.layout.pools, self._allowed
        return self._backend.self_check(CheckedModel(*model, *sizes, state_dir))

    def init_kv_cache(self, blocks: list[int], rows: int, sequences: int, length: int) -> None:
        """`blocks` has the size of each of the scheduler's cache groups."""
        self.pools, self.batch, self.runner = self.allocate(blocks, rows, sequences, length)
        self.scratch_blocks = range(blocks[-1], blocks[-1] + SCRATCH_BLOCKS)
        (warm_up_encoder if self._is_encoder else warm_up)(self.batch, self.runner)

    def allocate(
        self, blocks: list[int], rows: int, sequences: int, length: int
    ) -> tuple[list[KVPool], Batch, Runner]:
        batch = Batch(rows, sequences, min(length, self._context_length), len(self.layout.pools))
        sizes = zip(self.layout.pools, self.layout.pool_blocks(blocks), strict=True)
        pools = [self._backend.kv_pool(pool, size, batch.max_length) for pool, size in sizes]
        return pools, batch, self._model.bind(batch, pools, self._allowed)

    def pools_of(self, group: int) -> list[KVPool]:
        """Return the pools whose block ids are those of one of the scheduler's cache groups."""
        return [p for p, own in zip(self.pools, self.layout.groups, strict=True) if own == group]

    def rebind(self) -> None:
        """Make a new runner, as the model's ops have changed. No run may be under way."""
        self.runner = self._model.bind(self.batch, self.pools, self._allowed)

    def make_room(self, rows: int, sequences: int) -> None:
        old = self.batch
        if sequences > len(old.spans) or rows > len(old.tokens):
            sizes = max(rows, len(old.tokens)), max(sequences, len(old.spans))
            batch = Batch(*sizes, old.max_length, len(self.pools))
            self.batch, self.runner = batch, self._model.bind(batch, self.pools, self._allowed)


class SelfDraft(LoadedModel):
    """A 4-bit copy of a loaded model, which has no pool but that model's."""

    def __init__(
        self, target: LoadedModel, manifest: Manifest, settings: EngineSettings, backend: Backend
    ) -> None:
        narrow = settings.model_copy(update={"precision": "int4", "arithmetic": "auto"})
        super().__init__(manifest, manifest.vocab_size, narrow, backend)
        self.layout = replace(target.layout, block_bytes=0, sliding=[])
        self._target = target

    def init_kv_cache(self, blocks: list[int], rows: int, sequences: int, length: int) -> None:
        self.pools = self._target.pools
        self.batch = Batch(rows, sequences, self._target.batch.max_length, len(self.pools))
        self.runner = self._model.bind(self.batch, self.pools, self._allowed)
        warm_up(self.batch, self.runner)


class LoadedModels:
    """A worker's model and perhaps its draft model, whose keys and values use group 0's ids."""

    def __init__(
        self, spawn: Spawn, settings: EngineSettings, backend: Backend, speculation: str
    ) -> None:
        self._backend, self._settings = backend, settings
        self._manifest = manifest = spawn.manifest
        self._neighbours = -(-spawn.workers // backend.device_count)
        length = spawn.max_model_len or requested_length(settings, manifest)
        self.speculation = "off" if manifest.pooler.bidirectional else speculation
        self._steps = step_sizes(manifest, backend, length)
        with _must_fit("the weights", "use a smaller model or a narrower precision"):
            self.main = LoadedModel(manifest, manifest.vocab_size, settings, backend)
            self.draft = self._load_draft(manifest, settings)
        self.models = [each for each in (self.main, self.draft) if each]
        self.block_bytes = sum(each.layout.block_bytes for each in self.models)

        self.failed_checks: dict[str, str] | None = None  # None if nothing was checked
        sizes = (*self._step_limits(spawn.limits), length)
        with _must_fit(*STEP_MEMORY):
            for each in self.models if settings.self_check else ():
                self.failed_checks = each.self_check(sizes, settings.state_dir)
        self._make_pools(spawn.limits, length, promised=spawn.max_model_len or 0)

    def resize_pools(self, limits: BatchLimits) -> None:
        """Make empty pools in the memory that there is now. The context can only grow."""
        for each in self.models:
            each.runner = each.pools = None  # type: ignore[assignment]
        promised, fixed = self.size.max_model_len, self._settings.max_model_len
        length = promised if fixed else requested_length(self._settings, self._manifest)
        self._make_pools(limits, length, promised)

    def limit_steps(self, limits: BatchLimits) -> Capacity:
        """Grow the batches if these limits need it. No run may be under way."""
        sequences, tokens = self._steps.within(limits)
        with _must_fit(*STEP_MEMORY):
            for each in self.models:
                each.make_room(tokens + self._steps.overshoot, sequences)
        return Capacity(sequences, tokens, len(self.main.batch.samples))

    def _step_limits(self, limits: BatchLimits) -> tuple[int, int]:
        """Return a step's most rows and sequences."""
        sequences, tokens = self._steps.within(limits)
        return tokens + self._steps.overshoot, sequences

    def _make_pools(self, limits: BatchLimits, length: int, promised: int) -> None:
        """`length` is lowered if the memory is short, but not below what is `promised`."""
        backend, sliding = self._backend, self.main.layout.sliding
        rows, sequences = self._step_limits(limits)
        trial = [1] * (1 + len(sliding))
        with _must_fit(*STEP_MEMORY):
            free = backend.free_memory(
                lambda: [each.allocate(trial, rows, sequences, length) for each in self.models]
            )

        def size(length: int) -> PoolSize:
            prefix_mb = HOST_PREFIX_CACHE_MB if backend.pool_on_host else None
            memory = self.block_bytes, free, prefix_mb, self._neighbours
            fixed = length == promised
            return size_pool(self._settings, sequences, length, *memory, fixed, sliding, rows)

        self.size: PoolSize = size(length)
        if self.size.max_model_len < promised:
            self.size = size(promised)
        blocks = [self.size.blocks, *(group.blocks for group in self.size.sliding)]
        with _must_fit("the KV pool", "lower kv_cache_fraction or kv_cache_tokens"):
            for each in self.models:
                each.init_kv_cache(blocks, rows, sequences, self.size.max_model_len)

    def _load_draft(self, manifest: Manifest, settings: EngineSettings) -> LoadedModel | None:
        if self.speculation == "self":
            return SelfDraft(self.main, manifest, settings, self._backend)
        if self.speculation == "draft" and manifest.draft:
            return LoadedModel(
                manifest.draft, manifest.vocab_size, settings, self._backend, CacheLayout.of_draft
            )
        return None


def requested_length(settings: EngineSettings, manifest: Manifest) -> int:
    context_length = manifest.context_length
    length = settings.max_model_len or manifest.pooler.default_length or context_length
    if length > context_length:
        message = f"max_model_len is {length}, but the model's context is {context_length}"
        raise SettingsError(message)
    return length


def warm_up(batch: Batch, runner: Runner) -> None:
    """Run one step with every feature, so that no request waits for a compiler."""
    batch.add_decode(0, 0, np.zeros(1, np.int32))
    sample, one = batch.add_sample(0, 0, 1, 0), np.ones(1, np.float32)
    batch.adjustments[sample] = LogitsAdjustment(np.zeros(1, np.int32), one, one, None)
    batch.logprob_requests[sample] = LogprobsRequest(1)
    runner.start().wait()


def warm_up_encoder(batch: Batch, runner: Runner) -> None:
    batch.add_prefill([0], 0, np.zeros(1, np.int32))
    batch.add_pooled(1)
    runner.start().wait()


@contextlib.contextmanager
def _must_fit(what: str, fix: str) -> Iterator[None]:
    """Explain running out of memory."""
    try:
        yield
    except MemoryError:
        raise SettingsError(f"the machine has no room for {what}; {fix}") from None
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        message = f"the GPU has no room for {what}; {fix}, or stop what else uses it"
        raise SettingsError(message) from None
