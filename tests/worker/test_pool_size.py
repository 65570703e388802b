import pytest

from minivllm import SettingsError
from minivllm.settings import EngineSettings
from minivllm.worker.loading import PoolSize, size_pool

MB = 1 << 20


def size(free_mb, default_prefix_mb=2048, **settings):
    """A context of 100 blocks, each of 1 MB."""
    return size_pool(EngineSettings(**settings), 32, 3200, MB, free_mb * MB, default_prefix_mb)


def test_a_share_of_memory_up_to_a_full_batch_of_full_contexts():
    assert size(1000) == PoolSize(800, 800, 3200)
    assert size(1000, kv_cache_fraction=0.2, prefix_cache_mb=5) == PoolSize(200, 5, 3200)
    assert size(10**6) == PoolSize(3200, 2048, 3200)
    assert size(10**6, default_prefix_mb=None) == PoolSize(3200, 3200, 3200)


def test_an_unset_context_is_lowered_to_fit():
    assert size(100) == PoolSize(80, 80, 80 * 32)
    assert size(100, kv_cache_tokens=33) == PoolSize(2, 2, 64)


def test_what_was_asked_for_and_cannot_fit_is_an_error():
    with pytest.raises(SettingsError, match=r"holds 2560 tokens, fewer than max_model_len \(3200"):
        size(100, max_model_len=3200)
    with pytest.raises(SettingsError, match="needs 101 MB, but 100 MB"):
        size(100, kv_cache_tokens=101 * 32)


def test_workers_divide_the_memory_but_each_keeps_a_promised_context():
    def among(workers, promised):
        return size_pool(EngineSettings(), 32, 3200, MB, 500 * MB, 0, workers, promised)

    assert among(2, False) == among(2, True) == PoolSize(200, 0, 3200)
    assert (among(8, False), among(8, True)) == (PoolSize(50, 0, 1600), PoolSize(100, 0, 3200))
