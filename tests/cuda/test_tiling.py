import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from minivllm.kernels.batch import SPAN
from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.cuda.runner import bucket_sizes
from minivllm.kernels.cuda.tiling import Tiling


@settings(max_examples=300)
@given(
    st.lists(st.one_of(st.just(1), st.integers(1, 150)), min_size=1, max_size=80),
    st.sampled_from([1, 3, 4, 7, 16, 71]),
    st.integers(0, 20),
    st.sampled_from([0, 100, 30_000]),
    st.booleans(),
)
def test_tiles_cover_each_row_once_and_fit_the_grid(lengths, group, padding, start, deterministic):
    firsts = [0, *itertools.accumulate(lengths)]
    spans = np.array([(row, n, start) for row, n in zip(firsts, lengths, strict=False)], SPAN)
    tiling = Tiling(AttentionSpec(0, 2 * group, 2, 64, 1), 2, len(lengths), 132, 86, deterministic)
    rows, owners = firsts[-1] + padding, []
    for grid, (tiles, splits) in zip(
        tiling.grids(rows), tiling.cut(spans, rows, np.arange(len(spans))), strict=True
    ):
        assert len(tiles) * splits <= grid.programs
        if splits > 1:
            assert len(tiles) <= grid.split_tiles and len(tiles) * splits <= grid.split_programs
        for first, count, table in tiles:
            assert count * group <= grid.queries
            owners += [(row, table) for row in range(first, first + count)]
    assert sorted(owners) == list(enumerate(np.repeat(range(len(lengths)), lengths)))


def test_a_large_step_with_few_long_sequences_is_split():
    tiling = Tiling(AttentionSpec(0, 32, 8, 128, 1), 2, 256, 132, 90, False)
    spans = np.array([(0, 1, 30_000), (1, 127, 20_000)], SPAN)
    assert [each.splits for each in tiling.cut(spans, 128, np.arange(2))] == [32, 8]


@given(st.integers(1, 8192), st.integers(1, 4096))
def test_every_batch_of_decodes_has_a_bucket_with_little_padding(rows, sequences):
    sizes = bucket_sizes(rows, sequences)
    assert min(rows, sequences) <= sizes[-1] <= rows and len(sizes) < 50
    assert all(0 < b - a <= min(a, max(16, a // 8)) for a, b in itertools.pairwise(sizes))
