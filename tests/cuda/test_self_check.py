"""The self-check passes sound kernels, catches each planted fault, and keeps answers right."""

import json
from unittest import mock

import pytest
import structlog
import torch

from minivllm import LLM, SamplingParams, SettingsError
from minivllm.kernels.cuda import attention, sampling
from minivllm.kernels.cuda.gpu import Gpu, Interpreter
from minivllm.kernels.cuda.kernels import KERNELS, Kernels
from minivllm.kernels.cuda.self_check import steps
from minivllm.kernels.cuda.self_check.comparison import Comparison
from tests.support import encoders, tiny
from tests.support.codes import KINDS, random_codes
from tests.support.cuda import ON_GPU, cuda_backend
from tests.support.engine import greedy
from tests.support.kernels import linear_weight

DEVICE = Gpu if ON_GPU else Interpreter
PROMPTS = [tiny.ids(3), tiny.ids(35, seed=1)]
PARAMS = [greedy(3, frequency_penalty=0.5), SamplingParams(max_tokens=3, seed=1, top_k=9)]


@pytest.fixture(autouse=True)
def checked_device(monkeypatch):
    """The interpreter is not checked unless it has an identity, and is too slow for long steps."""
    monkeypatch.setattr(Interpreter, "identity", "a card 570.1")
    if not ON_GPU:
        monkeypatch.setattr(steps, "EARLY", [[(0, 0, 5), (1, 0, 2)], [(0, 5, 1), (1, 2, 1)]])
        monkeypatch.setattr(steps, "LEAST_ROWS", 8)
        monkeypatch.setattr(steps, "LATE", 0)


@pytest.fixture
def start(tmp_path):
    def start(model, **settings):
        sizes = {"max_batch_size": 2, "max_batch_tokens": 8, "state_dir": tmp_path / "state"}
        sizes["self_check"] = True
        return LLM(model, device="cuda", **sizes | settings)

    return start


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


def failed(llm):
    return llm._ring.worker.loaded.failed_checks


def assert_right(llm, model, **settings):
    right = LLM(model, backend="reference", **settings).generate(PROMPTS, PARAMS)
    assert [c.token_ids for c in llm.generate(PROMPTS, PARAMS)] == [c.token_ids for c in right]


def spoil(monkeypatch, *names):
    """One value of each result is wrong."""

    def spoiling(kernel):
        def spoiled(*arguments):
            result = kernel(*arguments)
            values = result[1] if isinstance(result, tuple) else result
            first = (0,) * values.ndim
            values[first] += 1 + values.abs().max() if values.is_floating_point() else 1
            return result

        return staticmethod(spoiled)

    for name in names:
        monkeypatch.setattr(Kernels, name, spoiling(getattr(Kernels, name)))


def test_sound_kernels_pass_at_full_length_and_are_checked_once(start, llama, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(Interpreter, "identity", "a card 570.1")
    if not ON_GPU:
        monkeypatch.setattr(steps, "LEAST_ROWS", 96)
    assert failed(start(llama, kv_dtype="int8")) == {}
    monkeypatch.setattr(Comparison, "watching", None)
    assert failed(start(llama, kv_dtype="int8")) == {}


def test_another_driver_or_a_cut_record_is_checked_again(start, llama, tmp_path, monkeypatch):
    start(llama)
    [record] = (tmp_path / "state/self-check").iterdir()
    assert json.loads(record.read_text()) == {"version": 1, "complete": True, "failed": {}}
    spoil(monkeypatch, "embed")
    assert failed(start(llama, self_check=False)) is None
    with monkeypatch.context() as patch:
        patch.setattr(Interpreter, "identity", "a card 580.2")
        patch.setattr("minivllm.kernels.cuda.gpu.driver_version", lambda: "another")
        assert list(failed(start(llama))) == ["embed"]
    record.write_text(record.read_text()[:9])
    assert list(failed(start(llama))) == ["embed"]


# Between them these models launch every kernel but an encoder's.
FAULTS = {
    "qwen3_next": ["linear_attention", "route", "multiply", "sample", "normalize"],
    "granitemoehybrid": ["causal_conv", "weighted_sum", "activate", "embed"],
    "gemma4_text": ["attention", "soft_cap", "add_adapters"],
    "gemma2": ["attention"],  # on transformers' layers
}


def test_every_kernel_has_a_fault_planted():
    assert {*sum(FAULTS.values(), ["encoder_attention"])} == set(KERNELS)


@pytest.mark.parametrize("kind", FAULTS)
def test_faults_are_caught_named_and_replaced(kind, start, tmp_path, monkeypatch):
    model = tiny.build(tmp_path / "model", kind)
    spoil(monkeypatch, *FAULTS[kind])
    with structlog.testing.capture_logs() as logs:
        llm = start(model)
    assert set(failed(llm)) == {each["kernel"] for each in logs if "kernel" in each}
    assert set(failed(llm)) == set(FAULTS[kind])
    assert_right(llm, model)


def test_an_encoders_fault(start, tmp_path, monkeypatch):
    model = encoders.build(tmp_path / "model", "modernbert")
    spoil(monkeypatch, "encoder_attention")
    llm = start(model, precision="fp32", max_model_len=16)
    assert list(failed(llm)) == ["encoder_attention"]
    [right] = LLM(model, backend="reference", precision="fp32").embed([[5, 9, 7]])
    assert llm.embed([[5, 9, 7]])[0] == pytest.approx(right, abs=1e-4)


def test_a_cache_that_is_not_written_is_caught(start, llama, monkeypatch):
    store = attention.rotate_and_store

    def store_elsewhere(cache, *arguments):
        store(cache._replace(parts=cache.parts | {"blocks": cache.parts["blocks"] + 1}), *arguments)

    monkeypatch.setattr(attention, "rotate_and_store", store_elsewhere)
    llm = start(llama, kv_dtype="int8")
    assert list(failed(llm)) == ["attention"]
    assert_right(llm, llama)


def test_a_kernel_that_does_not_compile_is_replaced_at_every_start(start, llama, monkeypatch):
    monkeypatch.setattr(sampling, "_sample", None)
    monkeypatch.setattr(Kernels, "multiply", mock.Mock(side_effect=RuntimeError("ptxas\nfailed")))
    for _ in range(2):
        llm = start(llama, precision="int4")
        assert failed(llm)["multiply"] == "RuntimeError: ptxas" and "sample" in failed(llm)
        assert_right(llm, llama, precision="int4")
    with pytest.raises(SettingsError, match=r"multiply failed .* unset deterministic"):
        start(llama, deterministic=True)


@pytest.mark.parametrize("fault", ["stale", "raises"])
def test_bad_graphs_give_way_to_direct_launches(fault, start, llama, monkeypatch):
    error = RuntimeError("operation not permitted when stream is capturing")
    capture = mock.Mock(side_effect=error if fault == "raises" else lambda w: [dict] * len(w))
    monkeypatch.setattr(DEVICE, "capture", capture)
    llm = start(llama)
    assert list(failed(llm)) == ["graphs"] and capture.call_count == 1
    assert_right(llm, llama)


def test_a_kernel_that_breaks_the_device_is_left_out_at_the_next_start(start, llama, monkeypatch):
    error = RuntimeError("CUDA error: an illegal memory access was encountered")

    def crash(*_):
        patch.setattr(DEVICE, "synchronize", mock.Mock(side_effect=error))

    monkeypatch.setattr(Kernels, "attention", staticmethod(crash))
    with (
        monkeypatch.context() as patch,
        pytest.raises(SettingsError, match=r"illegal.*start again"),
    ):
        start(llama)
    llm = start(llama)
    assert list(failed(llm)) == ["attention"]
    assert_right(llm, llama)


def test_running_out_of_memory_is_no_verdict(start, llama, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SettingsError, match="no room"):
        error = torch.OutOfMemoryError("CUDA out of memory")
        patch.setattr(Kernels, "activate", mock.Mock(side_effect=error))
        start(llama)
    assert failed(start(llama)) == {}


@pytest.mark.parametrize("kind", KINDS)
def test_torch_unpacks_every_kind_of_codes(kind):
    codes = random_codes(kind, 5, 256, torch.float32)
    unpacked = linear_weight(cuda_backend(), codes).weight.rows(slice(1, 4))
    assert torch.equal(unpacked.floats().cpu(), codes.floats()[1:4])


def test_graphs_that_can_end_apart_never_share_a_stream(monkeypatch):
    streams = iter([1, 1, 2, 1, 2, 2])
    cuda = mock.MagicMock()
    cuda.Stream.side_effect = lambda _: next(streams)
    cuda.get_device_properties().configure_mock(major=9, minor=0)
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch.backends, "cuda", settings := mock.Mock())
    gpu = Gpu(torch.device("cuda", 0))
    assert settings.matmul.allow_bf16_reduced_precision_reduction is False
    first, second = gpu.capture([dict, dict]), gpu.capture([dict])
    assert [each.stream for each in (*first, *second)] == [1, 1, 2]
    del second
    assert gpu.capture([dict])[0].stream == 2
