"""The disk tier with real models and files. A new `LLM` stands for a restart."""

import errno
import fcntl
import os
import shutil

import pytest
from structlog.testing import capture_logs

from minivllm import LLM
from minivllm.scheduler.disk.costs import Costs
from minivllm.worker.disk import folder as folder_module
from minivllm.worker.disk.folder import PAGE, PARTIAL, BlockFolder, footprint
from minivllm.worker.snapshots import file_format
from tests.support import tiny
from tests.support.engine import greedy, request, scheduler_of

PROMPT = tiny.ids(200)
PARAMS = greedy(5, logprobs=3)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The tests share `state_dir` for its kernels, but not this."""
    path = tmp_path / "prefix-cache"
    monkeypatch.setattr("minivllm.worker.worker.BlockFolder", lambda _, n: BlockFolder(path, n))
    monkeypatch.setattr(Costs, "choose_reading", lambda *_: True)  # a tiny model computes quickly
    return path


def start(model, **settings):
    return LLM(model, **{"disk_cache_mb": 50} | settings)


def reply(llm, prompt=PROMPT, params=PARAMS):
    [completion] = llm.generate(prompt, params)
    return completion.cached_tokens, completion.token_ids, completion.logprobs


def files(folder):
    """The most recently used first."""
    return sorted(folder.glob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("llama", "auto"), ("mistral", "auto"), ("lfm2", "auto"), ("gemma3_text", "reference")],
)
def test_a_conversation_goes_on_after_a_restart(tmp_path, folder, kind, backend):
    model = tiny.build(tmp_path / "model", kind, max_position_embeddings=512)
    first = start(model, backend=backend)
    turn = [*PROMPT, *reply(first, params=greedy(30))[1], 7, 8]
    shutil.copytree(folder, kept := tmp_path / "kept")
    expected = reply(first, turn)
    shutil.rmtree(folder)
    kept.rename(folder)
    second = start(model, backend=backend)
    reply(second, tiny.ids(50, seed=1))  # so that the blocks land elsewhere
    assert reply(second, turn) == expected and expected[0] == 224


def test_files_are_private_snapshots_that_are_there_when_the_call_returns(tiny_llama, folder):
    llm = start(tiny_llama)
    reply(llm, params=greedy(1))
    assert folder.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    tokens = []
    for path in files(folder):
        with path.open("rb") as file:
            [(key, _)] = file_format.read_blocks(file, file_format.read_header(file))
        tokens += memoryview(key)[16:].cast("i")
    assert tokens == PROMPT[:192]
    stats = scheduler_of(llm).tracker.disk_stats
    sizes = [path.stat().st_size for path in files(folder)]
    assert (stats.written_bytes, stats.used_bytes) == (sum(sizes), sum(map(footprint, sizes)))


def test_it_is_off_by_default(tiny_llama, folder):
    reply(LLM(tiny_llama))
    assert not folder.exists()


def test_warming_the_pool_spares_loaded_blocks(tiny_llama, folder):
    _, *expected = reply(start(tiny_llama))
    llm = start(tiny_llama, kv_cache_tokens=256)
    worker, handle = llm._ring.worker, llm._ring.worker.handle

    def handle_and_idle(*arguments):
        handle(*arguments)
        while worker.idle():
            pass

    worker.handle = handle_and_idle
    assert reply(llm) == (192, *expected)


def test_a_damaged_file_costs_a_miss_and_is_written_again(tiny_llama, folder):
    _, *expected = reply(start(tiny_llama))
    paths = files(folder)
    sound = [path.read_bytes() for path in paths]
    whole = sound[2]
    damaged = [b"", whole[:40], whole[:-1], whole + b"\0", sound[3]]
    damaged += [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (30, 999, -7)]
    for content in damaged:
        paths[2].write_bytes(content)
        paths[4].write_bytes(content)
        llm = start(tiny_llama)
        assert reply(llm) == (64, *expected)
        assert scheduler_of(llm).tracker.disk_stats.failed_reads == 2
        assert [path.read_bytes() for path in paths] == sound


def test_files_that_vanish_after_they_were_found_cost_a_miss(tiny_llama, folder, monkeypatch):
    _, *expected = reply(start(tiny_llama))
    llm = start(tiny_llama)
    shutil.rmtree(folder)
    monkeypatch.setattr(BlockFolder, "has", lambda *_: True)
    assert reply(llm) == (0, *expected) and len(files(folder)) == 6


def test_other_numerics_or_weights_miss(tiny_llama, folder, tmp_path):
    reply(start(tiny_llama))
    other = tiny.build(tmp_path / "other", max_position_embeddings=8192, rms_norm_eps=0.1)
    for llm in (start(tiny_llama, backend="reference"), start(other)):
        assert reply(llm)[0] == 0
    assert reply(start(shutil.copytree(tiny_llama, tmp_path / "renamed")))[0] == 192


def test_a_salt_hits_only_its_own_blocks(tiny_llama, folder):
    def cached(llm, salt):
        salted = request(f"req-{salt}", PROMPT, greedy(1, seed=0))
        salted.cache_salt = salt
        *_, (_, last, _) = llm._ring.run([salted])
        return last.finish.cached_tokens

    first = start(tiny_llama)
    assert [cached(first, salt) for salt in "aba"] == [0, 0, 192]
    second = start(tiny_llama)
    assert [cached(second, salt) for salt in ("", "c", "b")] == [0, 0, 192]


def test_servers_share_one_limit_and_evict_the_least_recently_used_ends(tiny_llama, folder):
    one, two = (start(tiny_llama, disk_cache_mb=1) for _ in range(2))
    reply(one)
    fitting = (1 << 20) // footprint(files(folder)[0].stat().st_size)
    old = tiny.ids(32 * (fitting // 2) + 1, seed=1)
    reply(two, old)
    reply(one)  # a hit in memory is a use too
    reply(one, tiny.ids(len(old), seed=2))
    assert sum(footprint(path.stat().st_size) for path in files(folder)) <= 1 << 20
    later = start(tiny_llama)
    assert reply(later)[0] == 192 and 0 < reply(later, old)[0] < len(old) - 1

    long = tiny.ids(32 * (fitting + 5), seed=3)
    reply(one, long)
    assert len(files(folder)) == fitting and reply(later, long)[0] == 32 * fitting


def test_a_start_clears_what_a_kill_left_and_applies_a_lower_limit(tiny_llama, folder):
    folder.mkdir(0o755)
    (folder / "usage").write_bytes(b"\xff" * 99)
    (folder / PARTIAL).write_bytes(b"cut")
    for age in range(4):
        (folder / f"{age}.kv").write_bytes(bytes(100 * PAGE))
        os.utime(folder / f"{age}.kv", (9 - age, 9 - age))
    reply(start(tiny_llama, disk_cache_mb=1), [5])
    assert {path.name for path in folder.iterdir()} == {"0.kv", "1.kv", "usage"}
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("fault", ["full", "not a folder", "locked"])
def test_a_disk_that_cannot_be_written_costs_one_warning(tiny_llama, folder, monkeypatch, fault):
    def full(*_):
        yield b"the beginning"
        raise OSError(errno.ENOSPC, "No space left on device")

    _, *expected = reply(LLM(tiny_llama))
    llm = start(tiny_llama)
    folder.mkdir()
    with (folder / "usage").open("wb") as usage, capture_logs() as logs:
        if fault == "full":
            monkeypatch.setattr(llm._ring.worker._disk, "_pieces", full)
        elif fault == "locked":
            monkeypatch.setattr(folder_module, "LOCK_TIMEOUT", 0)
            fcntl.flock(usage, fcntl.LOCK_EX)
        else:
            shutil.rmtree(folder)
            folder.touch()
        assert [reply(llm), reply(llm)] == [(0, *expected), (192, *expected)]
    assert [e["event"] for e in logs if e["log_level"] != "debug"] == [
        "cannot write the disk cache"
    ]
    assert not (files(folder) or (folder / PARTIAL).exists())
    assert not scheduler_of(llm).cache.pool.ref_counts
