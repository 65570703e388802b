import os
import shutil
import struct
from dataclasses import replace

import pytest

from minivllm import LLM
from minivllm.scheduler.cache.hashing import hash_block
from minivllm.worker.snapshots import file_format
from tests.support import tiny
from tests.support.engine import change, greedy
from tests.support.server import ROOT

PROMPT = tiny.ids(70)


@pytest.fixture(scope="module")
def saved(tiny_llama, state_dir):
    llm = LLM(tiny_llama)
    llm.generate(PROMPT, greedy(1))
    assert change(llm, "save", name="sound").content == {"name": "sound", "tokens": 64}
    return state_dir / "snapshots/sound.kv"


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_restored_cache_is_hit_and_gives_the_same_logprobs(tiny_llama, backend):
    first, second = (LLM(tiny_llama, backend=backend) for _ in range(2))
    first.generate(PROMPT, greedy(1))
    change(first, "save", name=backend)
    second.generate(tiny.ids(50, seed=1), greedy(1))  # so that the blocks land elsewhere
    assert change(second, "load", name=backend).content["tokens"] == 64
    [ours], [right] = (llm.generate(PROMPT, greedy(9, logprobs=3)) for llm in (second, first))
    assert (ours.cached_tokens, ours.logprobs) == (64, right.logprobs)


def test_warming_the_pool_spares_restored_blocks(tiny_llama, saved):
    llm = LLM(tiny_llama, kv_cache_tokens=128)
    change(llm, "load", name="sound")
    while llm._ring.worker.idle():
        pass
    ours, right = (e.generate(PROMPT, greedy(3, logprobs=3))[0] for e in (llm, LLM(tiny_llama)))
    assert (ours.cached_tokens, ours.logprobs) == (64, right.logprobs)


def test_a_small_pool_takes_the_beginning(tiny_llama, saved):
    llm = LLM(tiny_llama, kv_cache_tokens=32)
    counts = change(llm, "load", name="sound").content
    assert (counts["tokens"], counts["saved_tokens"]) == (32, 64)


def test_any_damage_is_refused_and_leaves_the_cache_alone(tiny_llama, saved):
    llm = LLM(tiny_llama)
    whole = saved.read_bytes()
    places = [*range(40), *range(40, len(whole), 997), *range(len(whole) - 12, len(whole))]
    damaged = [whole[:at] for at in places] + [whole + b"\0"]
    damaged += [whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :] for at in places]
    for content in damaged:
        saved.with_name("damaged.kv").write_bytes(content)
        assert change(llm, "load", name="damaged").code == "snapshot_damaged"
    for version in (2, 3):
        saved.with_name("damaged.kv").write_bytes(whole.replace(b"-kv 1", b"-kv %d" % version, 1))
        assert f"has version {version}" in change(llm, "load", name="damaged").message
    assert llm.generate(PROMPT, greedy(1))[0].cached_tokens == 0


def test_another_model_is_refused(saved, tmp_path):
    model = tiny.build(tmp_path, max_position_embeddings=8192, rms_norm_eps=0.1)
    assert "of another model" in change(LLM(model), "load", name="sound").message


@pytest.mark.parametrize("settings", [{}, {"precision": "bf16"}, {"precision": "int8"}])
def test_other_numbers_are_recomputed_to_the_servers_own_bits(tiny_llama, saved, settings):
    warm, cold = (LLM(tiny_llama, **settings) for _ in range(2))
    counts = change(warm, "load", name="sound").content
    assert (counts["tokens"], counts["recomputed_tokens"]) == (64, 64 if settings else 0)
    assert change(warm, "load", name="sound").content == counts | {"recomputed_tokens": 0}
    [ours], [right] = (llm.generate(PROMPT, greedy(5, logprobs=3)) for llm in (warm, cold))
    assert (ours.cached_tokens, ours.logprobs) == (64, right.logprobs)


@pytest.mark.parametrize(
    ("changes", "token", "cause"),
    [
        ({}, -1, "a token that the model lacks"),
        ({}, 10**6, "a token that the model lacks"),
        ({"block_bytes": "8"}, 1, "no valid block size"),
        ({"block_size": 16}, 1, "blocks of 16 tokens"),
    ],
)
def test_sound_checksums_do_not_excuse_bad_contents(tiny_llama, saved, changes, token, cause):
    with saved.open("rb") as file:
        header = replace(file_format.read_header(file), numerics="other", block_bytes=8)
    block = file_format.encode_block(struct.pack("<16s32i", b"", *[token] * 32), bytes(8))
    start = file_format.encode_header(replace(header, **changes))
    saved.with_name("bad.kv").write_bytes(start + block + b"E\1\0\0\0")
    assert cause in change(LLM(tiny_llama), "load", name="bad").message


def test_a_save_that_fails_leaves_the_old_file(tiny_llama, saved, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    llm = LLM(tiny_llama)
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in change(llm, "save", name="sound").message
    assert saved.read_bytes() == before and saved.stat().st_mode & 0o777 == 0o600


def test_version_1_still_opens():
    with (ROOT / "tests/samples/snapshot-v1.kv").open("rb") as file:
        header = file_format.read_header(file)
        hash_inputs = [hash_input for hash_input, _ in file_format.read_blocks(file, header)]
    assert (header.model, header.precision, header.block_size) == ("tiny", "fp32", 32)
    assert [struct.unpack("<16s32i", hash_input) for hash_input in hash_inputs] == [
        (bytes(16), *range(3, 35)),
        (hash_block(hash_inputs[0]), *range(35, 67)),
    ]


@pytest.mark.parametrize(("name", "recomputed"), [("v1-window", 160), ("v2", 0)])
def test_both_versions_open_whole_for_a_model_with_a_window(tmp_path, saved, name, recomputed):
    """Each has the reference backend's cache after the prompt below. Release 1 wrote the first."""
    model = shutil.copytree(ROOT / "tests/samples/release-1/model", tmp_path / "model")
    tiny.edit_json(model / "config.json", model_type="mistral", sliding_window=19)
    shutil.copy(ROOT / f"tests/samples/snapshot-{name}.kv", saved.parent)
    warm, cold = (LLM(model, backend="reference") for _ in range(2))
    counts = change(warm, "load", name=f"snapshot-{name}").content
    assert (counts["tokens"], counts["recomputed_tokens"]) == (160, recomputed)
    prompt = list(range(3, 173))
    for length in (70, 170):
        [ours], [right] = (llm.generate(prompt[:length], greedy(4)) for llm in (warm, cold))
        assert (ours.cached_tokens, ours.token_ids) == (length // 32 * 32, right.token_ids)


def test_a_block_of_no_cache_group_is_refused(tiny_llama, saved):
    saved.with_name("bad.kv").write_bytes(saved.read_bytes()[:-5] + b"G\1")
    assert "of no cache group" in change(LLM(tiny_llama), "load", name="bad").message
