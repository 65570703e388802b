"""Bring a model up on a backend: weights, then a KV pool in the memory that is left."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from minivllm.errors import SettingsError
from minivllm.executor.pool_size import PoolSize, requested_length, size_pool
from minivllm.kernels.batch import Batch, Scoring, Steering
from minivllm.kernels.interface import Kernels, KVPool, Runner
from minivllm.model.decoder import Decoder
from minivllm.model.spec import DecoderSpec
from minivllm.settings import EngineSettings
from minivllm.wire.parts import Manifest


@dataclass(frozen=True)
class Loaded:
    batch: Batch
    pool: KVPool
    runner: Runner
    size: PoolSize
    block_bytes: int


def load(manifest: Manifest, settings: EngineSettings, kernels: Kernels) -> Loaded:
    length = requested_length(settings, manifest.context_length)
    with _must_fit("the weights", "use a smaller model or a 16-bit precision"):
        spec = DecoderSpec(**manifest.decoder)
        decoder = Decoder(spec, manifest.weight_files, settings.precision, kernels)
    sequences = settings.max_batch_size or kernels.max_batch_size
    rows = settings.max_batch_tokens or max(kernels.max_batch_tokens, sequences)
    allowed = torch.ones(manifest.vocab_size, dtype=torch.bool)
    allowed[manifest.missing_tokens] = False

    def bind(blocks: int, length: int) -> tuple[Batch, KVPool, Runner]:
        batch = Batch(rows, sequences, length)
        pool = kernels.kv_pool(decoder.attention, blocks, decoder.rope(length))
        return batch, pool, kernels.bind(decoder.forward, batch, pool, allowed)

    with _must_fit("a step's working memory", "lower max_batch_tokens or max_batch_size"):
        free = kernels.free_memory(lambda: bind(1, length))
    block_bytes = kernels.block_bytes(decoder.attention)
    size = size_pool(settings, sequences, length, block_bytes, free, kernels.prefix_cache_mb)
    with _must_fit("the KV pool", "lower kv_cache_fraction or kv_cache_tokens"):
        batch, pool, runner = bind(size.blocks, size.max_model_len)
        warm_up(batch, runner)
    return Loaded(batch, pool, runner, size, block_bytes)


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
    except RuntimeError as error:
        if "out of memory" not in str(error) and "ALLOC_FAILED" not in str(error):
            raise
        message = f"the GPU has no room for {what}; {fix}, or stop what else uses it"
        raise SettingsError(message) from None
