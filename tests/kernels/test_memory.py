import os

import numpy as np
import pytest

from minivllm import LLM
from minivllm.kernels.cpu import recorder
from minivllm.kernels.cpu.simd.memory import Arena, discard
from tests.support import tiny
from tests.support.engine import greedy


@pytest.fixture
def state(tmp_path, tiny_llama, state_dir):
    LLM(tiny_llama)
    (tmp_path / "prepared").symlink_to(state_dir / "prepared")
    return tmp_path


def logprobs(model, state):
    return LLM(model, state_dir=state).generate(tiny.ids(9), greedy(3, logprobs=1))[0].logprobs


def test_weights_are_packed_once_and_again_if_the_file_is_cut(tiny_llama, state, monkeypatch):
    right = logprobs(tiny_llama, state)
    [file] = state.rglob("*.packed")
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "pack_matrix", None)
        assert logprobs(tiny_llama, state) == right
    whole = file.read_bytes()
    for size in (0, 5000, len(whole) - 1):
        file.unlink()
        file.write_bytes(whole[:size])
        assert logprobs(tiny_llama, state) == right and file.read_bytes() == whole


def test_without_room_for_the_file_a_worker_keeps_its_own(tiny_llama, state, state_dir):
    (state / "weights").touch()
    assert logprobs(tiny_llama, state) == logprobs(tiny_llama, state_dir)


def test_files_long_unused_are_deleted(tiny_llama, state):
    (state / "weights").mkdir()
    for name in ("old", "recent"):
        (state / f"weights/{name}.packed").touch()
    os.utime(state / "weights/old.packed", (0, 0))
    logprobs(tiny_llama, state)
    left = {path.stem for path in state.rglob("*.packed")}
    assert "recent" in left and "old" not in left


def test_discarding_spares_the_neighbours():
    blocks = Arena().zeros((3, 50_001))
    blocks[:] = 1
    discard(blocks[1:2])
    assert blocks[[0, 2]].all() and not blocks[1, 20_000:30_000].any()
    assert np.count_nonzero(blocks[1]) < 2 * os.sysconf("SC_PAGESIZE") // 4
