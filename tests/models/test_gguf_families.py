"""Mixtures, Gemma 4, Granite, Phi-3 and SmolLM3 from GGUF, against transformers on their values."""

import gguf
import numpy as np
import pytest
import structlog
import torch
from gguf import GGMLQuantizationType as Kind

from minivllm import LLM, ModelError
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.formats.gguf.source import GGUFSource
from tests.support import tiny
from tests.support.engine import greedy, mean_error, worst_error
from tests.support.gguf_files import Q4_K_M, WIDE, convert

NO_WINDOWS = {"use_sliding_window": False, "sliding_window": None}
FAMILIES = {
    "mixtral": {"kind": "mixtral", "sliding_window": None},
    "qwen3moe": {"kind": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": [], **NO_WINDOWS},
    "granite": {"kind": "granite", "attention_bias": True, "mlp_bias": True},
    "granitemoe": {"kind": "granitemoe", "tie_word_embeddings": True},
    "gpt-oss": {"kind": "gpt_oss"},
    "phi3": {"kind": "phi3"},
    "smollm3": {"kind": "smollm3", "num_hidden_layers": 4, "no_rope_layers": None}
    | {"layer_types": None, **NO_WINDOWS},
    "gemma4 with shared KV": {"kind": "gemma4_text"},
    "gemma4 with experts": {"kind": "gemma4_text"} | tiny.GEMMA4_MIXTURE,
}
ONE_WIDE_LAYER = WIDE | {"num_hidden_layers": 1, "deviation": 0.05}
SHAPE = (5, 512, 256)  # of the wide mixture's gates and values


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("m"), "granitemoe", torch.float16, **ONE_WIDE_LAYER)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def gate_up(path, precision="auto"):
    source = GGUFSource([str(path)], precision, "auto")
    return source.experts("layers.0.block_sparse_moe.", "gate_up", *SHAPE)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(family, path):
    reference = convert(tiny.build(path.parent, **FAMILIES[family]), path)
    assert worst_error(path, reference, backend="reference") < 0.002


def test_longrope_has_the_factors_of_the_served_length(path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
    rope |= {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
    sizes = {"original_max_position_embeddings": 200, "max_position_embeddings": 800}
    folder = tiny.build(path.parent, "phi3", rope_parameters=rope, **sizes)
    amplitude = float(np.sqrt(1 + np.log(4) / np.log(200)))
    reference = convert(folder, path, metadata={"phi3.rope.scaling.attn_factor": amplitude})
    assert worst_error(path, reference, backend="reference", max_model_len=200) < 0.002
    prompt = [tiny.ids(300)]
    [ours], [theirs] = (
        LLM(m, backend="reference").generate(prompt, greedy(8)) for m in (path, folder)
    )
    assert ours.token_ids == theirs.token_ids


@pytest.mark.parametrize("kind", [Kind.Q4_K, Kind.Q6_K, Kind.MXFP4], ids=lambda kind: kind.name)
def test_experts_keep_their_codes(mixture, path, kind):
    experts = convert(mixture, path, {"": kind}).model.layers[0].block_sparse_moe.experts
    assert torch.equal(gate_up(path).floats(), experts.gate_up_proj.flatten(0, 1))
    assert torch.equal(gate_up(path, "fp32"), experts.gate_up_proj.flatten(0, 1))


def test_quantized_experts_on_the_cpu(mixture, path):
    reference = convert(mixture, path, Q4_K_M | {"ffn_down_exps": Kind.Q6_K})
    assert 0.0001 < mean_error(path, reference) < 0.03


def test_gpt_oss_in_mxfp4_with_its_biases(path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "deviation": 0.1}
    kinds = {f"ffn_{part}_exps": Kind.MXFP4 for part in ("gate", "up", "down")}
    reference = convert(tiny.build(path.parent, "gpt_oss", **sizes), path, kinds)
    assert worst_error(path, reference, backend="reference") < 0.002


def test_gates_and_values_of_two_types_are_held_at_8_bits(mixture, path):
    model = convert(mixture, path, {"": Kind.Q4_K, "ffn_up_exps": Kind.Q5_0})
    expected = model.model.layers[0].block_sparse_moe.experts.gate_up_proj.flatten(0, 1)
    structlog.reset_defaults()
    with structlog.testing.capture_logs() as logs:
        found = gate_up(path)
    assert (found.floats() - expected).abs().max() < expected.abs().max() / 200
    assert [each["tensors"] for each in logs] == [
        ["blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight"]
    ]


def test_float_experts_are_rounded_as_from_safetensors(path):
    folder = tiny.build(
        path.parent, "mixtral", torch.float16, sliding_window=None, rms_norm_eps=2**-20
    )
    convert(folder, path, {"": Kind.F16})
    both = [LLM(model, precision="int4", backend="reference") for model in (folder, path)]
    first, second = (llm.generate("My dog likes", greedy(8, logprobs=3, seed=0)) for llm in both)
    assert first == second


def test_damaged_experts_are_named(mixture, path):
    convert(mixture, path)
    name = "blk.0.ffn_up_exps.weight"
    stored = Checkpoint([path]).tensor(name)
    stack = gguf.dequantize(stored.read(), stored.kind).reshape(stored.shape)
    spoiled = np.concatenate([stack[:4], stack[4:] * np.nan])
    for message, tensor in {
        f"lacks the tensor {name}": None,
        rf"{name} \[4, 256, 256\], but its metadata implies \[5, 256, 256\]": (stack[:4], Kind.F32),
        f"{name} has values that are not finite": (spoiled, Kind.F32),
    }.items():
        convert(mixture, path, tensors={name: tensor})
        with pytest.raises(ModelError, match=message):
            gate_up(path)
