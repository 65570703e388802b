"""Tiny random checkpoints against transformers, through chunked prefill and decode."""

import json

import pytest
import torch

from minivllm.loader.prepare import prepare
from tests.support import tiny
from tests.support.engine import EXACT, oracle, worst_error

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 32}


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **more}}


CASES = {
    "gpt2": {"kind": "gpt2"},
    "gpt2 bf16 untied": {"kind": "gpt2", "dtype": torch.bfloat16, "tie_word_embeddings": False},
    "gpt2 fp16": {"kind": "gpt2", "dtype": torch.float16},
    "llama 2 (no GQA) fp16": {"num_key_value_heads": 6, "head_dim": 64, "dtype": torch.float16},
    "llama 3 bf16 sharded": {"dtype": torch.bfloat16, "shard": "30KB"}
    | rope("llama3", **LLAMA3, **ORIGINAL),
    "linear rope, tied": {"tie_word_embeddings": True} | rope("linear", factor=4.0),
    "dynamic rope": rope("dynamic", factor=2.0),
    "yarn rope": rope("yarn", factor=8.0, **ORIGINAL),
    "biases, gelu": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_new"},
    "one KV head for 16": {"hidden_size": 48, "num_attention_heads": 16, "num_key_value_heads": 1},
    "wide": {"hidden_size": 210, "intermediate_size": 401, "head_dim": 80},
    "mistral": {"kind": "mistral", "dtype": torch.bfloat16},
    "qwen2": {"kind": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"kind": "qwen3", "head_dim": 22} | rope("yarn", factor=8.0, **ORIGINAL),
    "phi": {"kind": "phi", "dtype": torch.float16},
    "phi, tied, with head norms": {
        "kind": "phi",
        "tie_word_embeddings": True,
        "qk_layernorm": True,
    },
    "gemma 3": {"kind": "gemma3_text", "dtype": torch.bfloat16},
    "gemma 3 with eyes": {"kind": "gemma3"},
}


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_on_every_backend(case, tmp_path, state_dir):
    reference = oracle(tiny.build(tmp_path, **CASES[case]))
    assert "config" not in prepare(1, str(tmp_path), None, state_dir).decoder  # on our layers
    assert worst_error(tmp_path, reference, **EXACT) < 0.002
    assert worst_error(tmp_path, reference, backend="reference") < 0.002


@pytest.mark.parametrize("case", ["gpt2", "biases, gelu", "llama 3 bf16 sharded"])
def test_int16_arithmetic_is_close(case, tmp_path):
    reference = oracle(tiny.build(tmp_path, **CASES[case]))
    assert 1e-4 < worst_error(tmp_path, reference, arithmetic="int16") < 0.05


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_precision_rounds_the_matrices(precision, dtype, tmp_path):
    reference = oracle(tiny.build(tmp_path))
    assert worst_error(tmp_path, reference, precision=precision, **EXACT) > 0.002
    for weight in reference.parameters():
        if weight.ndim == 2:
            weight.data = weight.data.to(dtype).float()
    assert worst_error(tmp_path, reference, precision=precision, **EXACT) < 0.002


@pytest.mark.parametrize("case", ["gpt2 fp16", "llama 3 bf16 sharded", "gemma 3"])
def test_the_defaults_for_16_bit_weights_are_close(case, tmp_path):
    reference = oracle(tiny.build(tmp_path, **CASES[case]))
    assert worst_error(tmp_path, reference) < 0.05


def test_rope_scaling_in_the_older_config_keys(tmp_path):
    reference = oracle(tiny.build(tmp_path, **rope("llama3", **LLAMA3, **ORIGINAL)))
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert worst_error(tmp_path, reference) < 0.002
