"""Experts in MXFP4, FP8, AWQ, GPTQ and compressed-tensors, against transformers on their values."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from minivllm import LLM, ModelError
from minivllm.loader.formats.safetensors_quantized import open_safetensors
from minivllm.loader.prepare import prepare
from minivllm.settings import EngineSettings
from tests.support import tiny
from tests.support.engine import mean_error, oracle, worst_error
from tests.support.quantized_checkpoints import LLAMA, TWO_MODULES, read_sample

MLP = "model.layers.0.mlp"
COUNT = 4
SIZES = LLAMA | {"num_experts_per_tok": 2, "mlp_only_layers": []}


def quantize(folder, values, codes, config):
    """Put `codes` in place of the tensors in `values`. Return transformers' model of the values."""
    file = folder / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    assert values.keys() <= stored.keys()
    save_file(stored | values, file)
    reference = oracle(folder)
    file.unlink()  # the reference may still map it
    save_file({k: v for k, v in stored.items() if k not in values} | codes, file)
    tiny.edit_json(folder / "config.json", quantization_config=config)
    return reference


def held(folder, state_dir, projection, outputs, inputs):
    source = open_safetensors(prepare(1, str(folder), None, state_dir), EngineSettings())
    return source.experts("layers.0.mlp.", projection, COUNT, outputs, inputs)[0]


def with_samples(folder, kinds):
    """Each name gets the module that a library packed in that kind, with scales of its own."""
    values, codes = {}, {}
    for index, (name, kind) in enumerate(kinds.items()):
        tensors, config = read_sample(kind)
        sample = TWO_MODULES["down" in name]
        for key in [key for key in tensors if key.startswith(sample)]:
            part = key.rpartition(".")[2]
            scaled = part in ("scales", "weight_scale", "dequantized")
            tensor = tensors[key] * (2, -1, 4, 1, -2)[index % 5] if scaled else tensors[key]
            if part == "dequantized":
                values[f"{MLP}.{name}.weight"] = tensor
            else:
                codes[f"{MLP}.{name}.{part}"] = tensor
    return quantize(folder, values, codes, config)


def experts(*projections):
    return [f"experts.{index}.{name}_proj" for index in range(COUNT) for name in projections]


@pytest.fixture(scope="module")
def narrow_floats(tmp_path_factory):
    """Its gates have the shape of one sample module."""
    sizes = SIZES | {"num_experts": COUNT, "moe_intermediate_size": 32}
    return tiny.build(tmp_path_factory.mktemp("narrow"), "qwen3_moe", **sizes)


@pytest.fixture
def narrow(narrow_floats, tmp_path):
    return shutil.copytree(narrow_floats, tmp_path / "model")


@pytest.mark.parametrize("kind", ["awq", "gptq-act-order", "ct-w4a16", "ct-fp8-block"])
def test_separate_experts_keep_their_codes(kind, narrow, state_dir):
    reference = with_samples(narrow, dict.fromkeys(experts("gate", "up"), kind))
    expected = reference.get_parameter(f"{MLP}.experts.gate_up_proj").flatten(0, 1)
    found = held(narrow, state_dir, "gate_up", 64, 64)
    assert found.bits == (8 if "fp8" in kind else 4)
    assert torch.equal(found.floats(), expected)
    assert mean_error(narrow, reference) < 0.05


def test_experts_that_differ_in_type_are_held_at_8_bits(narrow, state_dir):
    kinds = dict.fromkeys(experts("gate", "up"), "gptq-act-order")
    del kinds["experts.1.up_proj"]
    reference = with_samples(narrow, kinds)
    assert held(narrow, state_dir, "gate_up", 64, 64).bits == 8
    assert mean_error(narrow, reference) < 0.05
    assert worst_error(narrow, reference, precision="fp32") < 0.002


def test_down_projections_and_a_quantized_router(tmp_path):
    tiny.build(tmp_path, "qwen3_moe", **SIZES, num_experts=32, moe_intermediate_size=96)
    names = ["gate", *(f"experts.{index}.down_proj" for index in range(32))]
    reference = with_samples(tmp_path, dict.fromkeys(names, "gptq-v1"))
    assert worst_error(tmp_path, reference, backend="reference") < 0.002


def test_fused_experts_in_fp8(narrow):
    oracle(narrow).save_pretrained(narrow, save_original_format=False)
    stored, values, codes = load_file(narrow / "model.safetensors"), {}, {}
    for name in (f"{MLP}.experts.gate_up_proj", f"{MLP}.experts.down_proj"):
        count, outputs, inputs = stored[name].shape
        scales = 0.5 + torch.rand(count, outputs // 32, inputs // 32)
        codes |= {name: stored[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        values[name] = codes[name].float() * scales.kron(torch.ones(1, 32, 32))
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    assert worst_error(narrow, quantize(narrow, values, codes, config), kv_dtype="fp32") < 0.002


def test_gpt_oss_in_mxfp4(tmp_path, state_dir):
    sizes = {"num_local_experts": COUNT, "hidden_size": 64, "intermediate_size": 96}
    stored = load_file(tiny.build(tmp_path, "gpt_oss", **sizes) / "model.safetensors")
    values, codes = {}, {}
    for name in [name for name in stored if name.endswith("_proj")]:
        count, inputs, outputs = stored[name].shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        codes |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    reference = quantize(tmp_path, values, codes, {"quant_method": "mxfp4"})
    down = held(tmp_path, state_dir, "down", 64, 96)
    assert down.bits == 4
    assert torch.equal(down.floats(), values[f"{MLP}.experts.down_proj"].mT.flatten(0, 1))
    assert worst_error(tmp_path, reference, backend="reference") < 0.002
    assert worst_error(tmp_path, reference, precision="fp32") < 0.002
    assert mean_error(tmp_path, reference) < 0.05


def test_mxfp4_in_another_family_is_refused_without_its_weights(narrow):
    tiny.edit_json(narrow / "config.json", quantization_config={"quant_method": "mxfp4"})
    (narrow / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="quantized with mxfp4 outside gpt-oss"):
        LLM(narrow)
