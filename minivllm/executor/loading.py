"""Bring a model up on a backend: weights, then a KV pool in the memory that is left."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from minivllm import model
from minivllm.errors import SettingsError
from minivllm.executor.pool_size import requested_length, size_pool
from minivllm.kernels.batch import Batch, Scoring, Steering
from minivllm.kernels.interface import Kernels, KVPool, Runner
from minivllm.model.checkpoint import Checkpoint
from minivllm.model.decoder import Decoder
from minivllm.model.digests import check_unchanged, fingerprint
from minivllm.model.spec import DecoderSpec
from minivllm.settings import EngineSettings
from minivllm.wire.messages import BatchLimits, Capacity, Spawn

STEP_MEMORY = ("a step's working memory", "lower max_batch_tokens or max_batch_size")


class Loaded:
    def __init__(self, order: Spawn, settings: EngineSettings, kernels: Kernels) -> None:
        manifest, self._kernels = order.manifest, kernels
        length = order.max_model_len or requested_length(settings, manifest.context_length)
        with _must_fit("the weights", "use a smaller model or a 16-bit precision"):
            self._decoder, self.precision = _load_weights(order, settings, kernels)
        self._allowed = torch.ones(manifest.vocab_size, dtype=torch.bool)
        self._allowed[manifest.missing_tokens] = False

        sequences, rows = self._sizes(order.limits)
        with _must_fit(*STEP_MEMORY):
            free = kernels.free_memory(
                lambda: self._bind(Batch(rows, sequences, length), self._new_pool(1, length))
            )
        self.block_bytes = kernels.block_bytes(self._decoder.attention)
        gpus = torch.cuda.device_count() if kernels.gpu_memory() else 1
        self.size = size_pool(
            settings,
            sequences,
            length,
            self.block_bytes,
            free,
            kernels.prefix_cache_mb,
            neighbours=-(-order.workers // gpus),
            promised=order.max_model_len is not None,
        )
        with _must_fit("the KV pool", "lower kv_cache_fraction or kv_cache_tokens"):
            self.pool = self._new_pool(self.size.blocks, self.size.max_model_len)
            self.batch = Batch(rows, sequences, self.size.max_model_len)
            self.runner = self._bind(self.batch, self.pool)
            warm_up(self.batch, self.runner)

    def limit_steps(self, limits: BatchLimits) -> Capacity:
        """Makes more room if these limits need it. No run may be under way."""
        (sequences, rows), old = self._sizes(limits), self.batch
        if sequences > len(old.spans) or rows > len(old.tokens):
            with _must_fit(*STEP_MEMORY):
                batch = Batch(
                    max(rows, len(old.tokens)), max(sequences, len(old.spans)), old.max_length
                )
                self.batch, self.runner = batch, self._bind(batch, self.pool)
        return Capacity(sequences, rows, len(self.batch.draws))

    def _sizes(self, limits: BatchLimits) -> tuple[int, int]:
        sequences = limits.max_batch_size or self._kernels.max_batch_size
        return sequences, limits.max_batch_tokens or max(self._kernels.max_batch_tokens, sequences)

    def _new_pool(self, blocks: int, length: int) -> KVPool:
        return self._kernels.kv_pool(self._decoder.attention, blocks, self._decoder.rope(length))

    def _bind(self, batch: Batch, pool: KVPool) -> Runner:
        return self._kernels.bind(self._decoder.forward, batch, pool, self._allowed)


def _load_weights(order: Spawn, settings: EngineSettings, kernels: Kernels) -> tuple[Decoder, str]:
    manifest, spec = order.manifest, DecoderSpec(**order.manifest.decoder)
    check_unchanged(manifest, settings.state_dir)
    checkpoint = Checkpoint(manifest.weight_files, spec.architecture, settings.precision)
    key = hashlib.sha256(f"{fingerprint(manifest)} {settings.precision} {spec}".encode())
    for source in sorted(Path(model.__file__).parent.glob("*.py")):
        key.update(source.read_bytes())
    decoder = kernels.load_weights(
        key.hexdigest(), lambda recall: Decoder(spec, checkpoint, kernels, recall)
    )
    return decoder, checkpoint.precision


def warm_up(batch: Batch, runner: Runner) -> None:
    """So that no request waits for a compiler."""
    batch.add_decode(0, 0, np.zeros(1, np.int32))
    draw, one = batch.add_draw(0, 0, 1, 0), np.ones(1, np.float32)
    batch.steering[draw] = Steering(np.zeros(1, np.int32), one, one, None)
    batch.scoring[draw] = Scoring(1)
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
