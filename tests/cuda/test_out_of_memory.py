"""Failed allocations, injected into the `cuda` backend."""

import numpy as np
import pytest
import torch

from minivllm import LLM, RequestError, SettingsError
from minivllm.kernels import device_memory
from minivllm.wire import messages as m
from tests.support import tiny
from tests.support.cuda import CudaBackend, CudaOps
from tests.support.engine import greedy


def fail_when(monkeypatch, method, condition):
    owner = CudaOps if hasattr(CudaOps, method) else CudaBackend
    original, failures = getattr(owner, method), []

    def failing(self, *args, **options):
        if condition(*args):
            failures.append(method)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")
        return original(self, *args, **options)

    monkeypatch.setattr(owner, method, failing)
    return failures


def load(model, **settings):
    return LLM(model, device="cuda", max_batch_size=2, max_batch_tokens=40, **settings)


def test_a_step_that_fails_half_way_is_run_again_in_parts(tiny_llama, monkeypatch):
    monkeypatch.setattr("minivllm.kernels.cuda.runner.GRAPH_ROWS", 4)
    llm, prompts = load(tiny_llama), [tiny.ids(5), tiny.ids(22, seed=1)]
    failures = fail_when(
        monkeypatch, "attention", lambda batch, _, spec, __: spec.layer and batch.inputs.rows > 12
    )
    assert llm.generate(prompts, greedy(3))[1].token_ids == (
        LLM(tiny_llama, backend="reference").generate(prompts, greedy(3))[1].token_ids
    )
    assert len(failures) == 3  # the step, the step again, and the long prompt alone


@pytest.mark.parametrize(
    ("method", "condition", "message"),
    [
        ("load_linear", lambda *_: True, "no room for the weights"),
        ("bind", lambda *_: True, "lower max_batch_tokens"),
        ("kv_pool", lambda _, blocks, __: blocks > 1, "lower kv_cache_fraction"),
    ],
)
def test_at_the_start_the_error_says_what_to_lower(
    tiny_llama, monkeypatch, method, condition, message
):
    fail_when(monkeypatch, method, condition)
    with pytest.raises(SettingsError, match=message):
        load(tiny_llama)


def test_the_pool_gets_its_share_of_what_a_trial_leaves(tiny_llama, monkeypatch):
    block_bytes, bound = 4 * 2 * 2 * 32 * 2 * 10, []
    fail_when(monkeypatch, "bind", lambda *_: bound.append(1))
    monkeypatch.setattr(
        device_memory, "free_bytes", lambda _: (10 if bound else 1000) * block_bytes
    )
    llm = load(tiny_llama, kv_cache_fraction=0.5)
    with pytest.raises(RequestError, match="maximum context length is 160 tokens"):
        llm.generate(tiny.ids(160))


def test_a_pool_grows_into_the_memory_that_a_swap_has_freed(tiny_llama, monkeypatch):
    block_bytes = 4 * 2 * 2 * 32 * 2 * 10
    monkeypatch.setattr(device_memory, "free_bytes", lambda _: 2 * block_bytes)
    llm = load(tiny_llama, kv_cache_fraction=1)
    [before] = llm.generate(tiny.ids(3), greedy(2))
    worker, limits = llm._ring.worker, m.BatchLimits(2, 40)
    assert (worker.ready.blocks, worker.ready.max_model_len) == (2, 64)
    monkeypatch.setattr(device_memory, "free_bytes", lambda _: 5 * block_bytes)
    beats = []  # their thread goes on while the worker has no pool
    fail_when(monkeypatch, "kv_pool", lambda *_: beats.append(worker.heartbeat()))
    ready = worker.reset(m.Adopt(limits, [], resize=True))
    assert {beat.worker for beat in beats} == {worker.name}
    assert (ready.blocks, ready.max_model_len, ready.computed) == (5, 160, [])
    batch = worker.loaded.main.batch
    batch.clear()
    batch.add_prefill(tiny.ids(3), 0, np.array([4], np.int32))
    batch.add_sample(0, 0, 1, 0)
    assert worker.loaded.main.runner.start().wait().tokens == before.token_ids[:1]
