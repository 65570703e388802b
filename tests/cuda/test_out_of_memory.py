"""Failed allocations, injected into the `cuda` backend."""

import pytest
import torch

from minivllm import LLM, RequestError, SettingsError
from minivllm.kernels import device_memory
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
