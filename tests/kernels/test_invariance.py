"""A request's logits have the same bits, whatever else is going on."""

import os
import subprocess
import sys

import pytest
import torch

from minivllm.kernels.cpu.simd.vector import AVX512
from tests.support import gguf_files, tiny
from tests.support.engine import EXACT, scheduler_of
from tests.support.invariance import Subject, unrelated
from tests.support.server import ROOT

LENGTHS = [1, 31, 32, 33, 63, 64, 65, 100]  # at and around block boundaries
MODELS = {
    "llama": ({"dtype": torch.bfloat16, "hidden_size": 210, "head_dim": 48}, EXACT),
    "llama int16": ({"dtype": torch.bfloat16, "hidden_size": 210}, {"arithmetic": "int16"}),
    "gemma 3 int8": ({"kind": "gemma3_text", "hidden_size": 210}, {"precision": "int8"}),
    "mistral int4": ({"kind": "mistral", "hidden_size": 210}, {"precision": "int4"}),
    "gpt2": ({"kind": "gpt2"}, {}),
    "gpt2 fp16": ({"kind": "gpt2", "dtype": torch.float16}, {}),
}


@pytest.fixture(scope="module", params=[*MODELS, "GGUF", "SmolLM2"])
def subject(request, tmp_path_factory):
    if request.param == "SmolLM2":
        return Subject(tiny.SMOL, unrelated([31, 32, 63, 64]), 6)
    if request.param == "GGUF":
        folder = tiny.build(tmp_path_factory.mktemp("model"), **gguf_files.WIDE)
        gguf_files.convert(folder, folder / "model.gguf", gguf_files.Q4_K_M)
        return Subject(folder / "model.gguf", unrelated(LENGTHS), 40)
    config, settings = MODELS[request.param]
    return Subject(
        tiny.build(tmp_path_factory.mktemp("model"), **config), unrelated(LENGTHS), 40, **settings
    )


@pytest.mark.parametrize("chunk", [1, 7, 32, 45, 512])
def test_in_a_crowd_at_any_chunk_size(subject, chunk):
    subject.assert_same_together(subject.load(max_batch_tokens=chunk))


@pytest.mark.parametrize("threads", [2, 7])
def test_on_any_number_of_threads(subject, threads):
    """With more threads than cores, items are taken over all the time."""
    subject.assert_same_together(subject.load(threads=threads))


def test_after_a_prefix_hit(subject):
    llm = subject.load()
    assert not any(completion.cached_tokens for completion in subject.assert_same_together(llm))
    hits = [completion.cached_tokens for completion in subject.assert_same_together(llm)]
    assert hits == [(len(prompt) - 1) // 32 * 32 for prompt in subject.prompts]


@pytest.mark.parametrize("name", ["llama", "gemma 3 int8"])
def test_among_sequences_that_share_more_or_fewer_blocks(name, tmp_path):
    """Their queries attend together. Gemma's layers have windows too."""
    config, settings = MODELS[name]
    model, common = tiny.build(tmp_path, **config), tiny.ids(100, seed=1)
    cuts = [(96, 1), (96, 5), (64, 3), (96, 2), (0, 70), (100, 0), (100, 0), (32, 1), (32, 20)]
    prompts = [common[:shared] + tiny.ids(own, seed=own + 1) for shared, own in cuts]
    subject = Subject(model, prompts, 34, **settings)
    for threads in (1, 2):
        completions = subject.assert_same_together(subject.load(threads=threads))
        assert [each.cached_tokens for each in completions[1:4]] == [96, 64, 96]


def test_after_preemption(subject):
    llm = subject.load(kv_cache_tokens=160 if subject.model == tiny.SMOL else 192)
    subject.assert_same_together(llm)
    assert scheduler_of(llm).preemptions > 0


@pytest.mark.skipif(not AVX512, reason="the other tests use the narrower vectors already")
def test_the_narrower_vectors_too():
    """The tile has another shape without AVX-512, and integers take other paths without VNNI."""
    narrow = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    files = [__file__, "tests/models/test_architectures.py", "tests/kernels/test_sampling.py"]
    files += ["tests/kernels/test_quantized.py", "tests/kernels/test_codes.py"]
    only = "not (SmolLM2 or narrower or prefix_hit or preemption or number_of_threads)"
    command = [sys.executable, "-m", "pytest", "-qx", *files, "-k", only]
    result = subprocess.run(
        command, env=os.environ | narrow, cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:]
