import pytest

from minivllm import SettingsError
from minivllm.settings import EngineSettings
from minivllm.wire.messages import SlidingGroup
from minivllm.worker.pool_size import PoolSize, size_pool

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


WINDOW = SlidingGroup("window", 8, 1, 5 * MB)
STATE = SlidingGroup("recurrent", 1, 1, 100 * MB)


def split(free_mb, groups, block_bytes=MB, **settings):
    """Each group's blocks, and the longest sequence, for a context of 1000 blocks."""
    settings = EngineSettings(kv_cache_fraction=1, **settings)
    arguments = (32, 32_000, block_bytes, free_mb * MB, 2000)
    size = size_pool(settings, *arguments, sliding=groups, rows=128)
    sliding = sum(group.blocks * group.block_bytes for group in size.sliding)
    assert size.prefix_bytes <= size.blocks * max(1, block_bytes) + sliding <= (free_mb + 1) * MB
    return [size.blocks, *(group.blocks for group in size.sliding)], size.max_model_len


def test_with_memory_to_spare_sliding_groups_get_a_full_batch_its_chunks_and_the_prefix_cache():
    assert split(10**6, [WINDOW, STATE]) == ([32_000, 320 + 8 + 200, 96 + 4 + 10], 32_000)


def test_a_window_lets_a_context_fit_that_would_need_three_times_the_memory():
    assert split(2000, [WINDOW]) == ([1000, 200], 32_000)
    assert split(100, [WINDOW], block_bytes=0) == ([32_000, 20], 32_000)


def test_a_small_machine_runs_fewer_sequences_at_once():
    assert split(1400, [STATE]) == ([700, 7], 700 * 32)
    assert split(1400, [STATE], max_model_len=32_000) == ([1000, 4], 32_000)
    assert split(400, [STATE]) == ([100, 3], 100 * 32)
    with pytest.raises(SettingsError, match="holds 28800 tokens"):
        split(1200, [STATE], max_model_len=32_000)


def test_kv_cache_tokens_counts_the_tokens_whatever_the_groups():
    assert split(10**6, [WINDOW, STATE], kv_cache_tokens=64) == ([2, 2, 2], 64)
    assert split(1400, [STATE], kv_cache_tokens=32_000) == ([1000, 4], 32_000)
    with pytest.raises(SettingsError, match="needs 1300 MB, but 1200 MB"):
        split(1200, [STATE], kv_cache_tokens=32_000)
