"""Mixtures, Gemma 4, Granite, Phi-3 and SmolLM3: tiny random checkpoints against transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from minivllm import LLM, ModelError
from minivllm.loader.prepare import prepare
from tests.support import tiny
from tests.support.engine import EXACT, mean_error, oracle, worst_error

CASES = {
    "mixtral": {"kind": "mixtral"},
    "qwen3_moe": {"kind": "qwen3_moe"},
    "granite": {"kind": "granite", "attention_bias": True, "mlp_bias": True},
    "granitemoe": {"kind": "granitemoe", "tie_word_embeddings": True},
    "gpt_oss": {"kind": "gpt_oss"},
    "phi3": {"kind": "phi3"},
    "smollm3": {"kind": "smollm3"},
    "gemma4 with shared KV, eyes and ears": {"kind": "gemma4"},
    "gemma4 with experts": {"kind": "gemma4_text"} | tiny.GEMMA4_MIXTURE,
}
MIXTURES = ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss", "gemma4 with experts"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives a case's folder, in bf16, and transformers' model of it."""
    built = {}

    def build(case):
        if case not in built:
            folder = tiny.build(tmp_path_factory.mktemp("m"), dtype=torch.bfloat16, **CASES[case])
            built[case] = folder, oracle(folder)
        return built[case]

    return build


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_in_float32_on_every_backend(case, checkpoint, state_dir):
    folder, reference = checkpoint(case)
    assert "config" not in prepare(1, str(folder), None, state_dir).decoder  # on our layers
    assert worst_error(folder, reference, backend="reference") < 0.002
    assert worst_error(folder, reference, precision="fp32") < 0.002


@pytest.mark.parametrize("case", CASES)
def test_the_defaults_for_16_bit_weights_are_close(case, checkpoint):
    assert mean_error(*checkpoint(case)) < 0.02


@pytest.mark.parametrize("case", [*MIXTURES, "phi3", "gemma4 with shared KV, eyes and ears"])
def test_8_and_4_bits_stay_near(case, checkpoint):
    eight, four = (mean_error(*checkpoint(case), precision=each) for each in ("int8", "int4"))
    assert 0.002 < eight < 0.25  # a wrong layer gives over 1.5
    assert eight < four < 1.2


def test_experts_in_fp16(checkpoint):
    assert worst_error(*checkpoint("gpt_oss"), precision="fp16", **EXACT) < 0.002


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe", "granitemoe"])
def test_the_names_that_transformers_has_in_memory(case, checkpoint, tmp_path):
    published, reference = checkpoint(case)
    folder = shutil.copytree(published, tmp_path / "model")
    reference.save_pretrained(folder, save_original_format=False)
    old, new = (load_file(each / "model.safetensors") for each in (published, folder))
    assert any(name.endswith("experts.gate_up_proj") for name in new.keys() - old.keys())
    assert worst_error(folder, reference, backend="reference") < 0.002


def test_gemma4_with_the_published_keys_for_its_global_layers(checkpoint, tmp_path):
    saved, reference = checkpoint("gemma4 with experts")
    folder = shutil.copytree(saved, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["per_layer_config"]
    config |= {"global_head_dim": 16, "num_global_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    assert worst_error(folder, reference, backend="reference") < 0.002


def test_longrope_takes_its_factors_by_the_served_length(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("phi3")[0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"original_max_position_embeddings": 200, "partial_rotary_factor": 0.75}

    def with_factors(short, long):
        scaling = {"type": "longrope", "short_factor": short, "long_factor": long}
        (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling}))
        return oracle(folder)

    short, long = [1.0, 1.2, 1.5], [1.5, 4.0, 9.0]
    always_long, by_length = with_factors(long, long), with_factors(short, long)
    assert worst_error(folder, by_length, max_model_len=200, **EXACT) < 0.002
    assert worst_error(folder, always_long, max_model_len=201, **EXACT) < 0.002
    assert worst_error(folder, always_long, **EXACT) < 0.002


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        ("granite", {"residual_multiplier": -1.0}, "a multiplier that is not positive"),
        ("mixtral", {"hidden_act": "relu"}, "the activation 'relu'"),
        ("gemma4 with experts", {"hidden_activation": "relu"}, "the activation 'relu'"),
    ],
)
def test_what_our_layers_lack_goes_to_transformers(case, change, cause, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(case)[0], tmp_path / "model")
    tiny.edit_json(folder / "config.json", **change)
    assert prepare(1, str(folder), None, tmp_path).decoder["reason"] == f"it has {cause}"


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 9}, "cannot go to 9 of 5 experts"),
        ("mixtral", {"intermediate_size": 9}, r"experts.0.gate_proj is \[83, 54\], but config"),
        ("granitemoe", {"intermediate_size": 9}, r"gate_up_proj is \[166, 54\], but config"),
    ],
)
def test_sizes_that_do_not_fit_are_named(case, change, message, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(case)[0], tmp_path / "model")
    tiny.edit_json(folder / "config.json", **change)
    with pytest.raises(ModelError, match=message):
        LLM(folder, backend="reference")
