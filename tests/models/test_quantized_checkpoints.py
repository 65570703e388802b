"""AWQ, GPTQ, compressed-tensors and FP8, against what their own libraries dequantize."""

import functools
import json
import shutil
import statistics
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from minivllm import LLM, ModelError
from minivllm.errors import SettingsError
from minivllm.kernels.quantized import Quantized
from minivllm.loader.formats.safetensors_quantized import open_safetensors
from minivllm.loader.prepare import prepare
from minivllm.loader.sizes import weight_bytes
from minivllm.settings import EngineSettings
from tests.support import tiny
from tests.support.engine import generate_with_logits, greedy, logprob_error, worst_error
from tests.support.quantized_checkpoints import KINDS, LLAMA, TWO_MODULES, put_in, read_sample

DOWN = TWO_MODULES[1]


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("floats"), **LLAMA)


@pytest.fixture
def folder(floats, tmp_path):
    return shutil.copytree(floats, tmp_path / "model")


def by_transformers(folder, block, modules=TWO_MODULES, **options):
    config = transformers.FineGrainedFP8Config(weight_block_size=block, **options)
    quantizer = SimpleNamespace(quantization_config=config)
    stored, tensors = load_file(folder / "model.safetensors"), {}
    for module in modules:
        name = f"{module}.weight"
        tensors |= Fp8Quantize(quantizer).convert({name: stored[name]})
        pair = tensors[name], tensors[f"{name}_scale_inv"]
        tensors[f"{module}.dequantized"] = Fp8Dequantize(quantizer)._dequantize_one(
            *pair, torch.float32
        )
    return tensors, config.to_dict()


def assert_read_exactly(folder, state_dir, tensors):
    source = open_safetensors(prepare(1, str(folder), None, state_dir), EngineSettings())
    expected = {k: v for k, v in tensors.items() if k.endswith(".dequantized")}
    assert expected
    for name, weight in expected.items():
        name = name.removeprefix("model.").replace("dequantized", "weight")
        (found,) = source.matrix([name], [len(weight)], weight.shape[1], False)
        assert isinstance(found, Quantized)
        assert torch.equal(found.floats(), weight)


@pytest.mark.parametrize("kind", KINDS)
def test_the_weights_are_the_librarys_to_the_bit(kind, folder, state_dir):
    tensors, config = read_sample(kind)
    put_in(folder, tensors, config)
    assert_read_exactly(folder, state_dir, tensors)


@pytest.mark.parametrize(
    ("block", "scale_fmt"), [((16, 32), "float"), ((32, 32), "ue8m0"), (None, "float")]
)
def test_transformers_fp8_is_read_to_the_bit(block, scale_fmt, folder, state_dir):
    tensors, config = by_transformers(folder, block, scale_fmt=scale_fmt)
    put_in(folder, tensors, config)
    assert_read_exactly(folder, state_dir, tensors)


@pytest.mark.parametrize(
    ("kind", "file", "content"),
    [
        ("gptq-v1", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("ct-fp8-tensor", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_a_config_in_a_file_of_its_own(kind, file, content, folder, state_dir):
    tensors, _ = read_sample(kind)
    put_in(folder, tensors, None)
    (folder / file).write_text(json.dumps(content))
    assert_read_exactly(folder, state_dir, tensors)


def test_modules_may_differ_in_bits_and_groups(folder, state_dir):
    (narrow, config), (wide, _) = read_sample("gptq-act-order"), read_sample("gptq-8-bit")
    tensors = narrow | {name: tensor for name, tensor in wide.items() if DOWN in name}
    put_in(folder, tensors, config | {"dynamic": {"+:.*down": {"bits": 8, "group_size": 32}}})
    assert_read_exactly(folder, state_dir, tensors)


def round_activations(reference, tensors):
    """As the CPU does for integer weights: to 8 bits, 32 at a time in the order of `g_idx`."""

    def rounded(order, _, inputs):
        groups = inputs[0][..., order].unflatten(-1, (-1, 32))
        step = groups.abs().amax(-1, keepdim=True) / 127
        return ((groups / step).round() * step).flatten(-2)[..., order.argsort()]

    for name, module in reference.named_modules():
        if f"{name}.dequantized" in tensors:
            groups = tensors.get(f"{name}.g_idx", torch.zeros(module.in_features))
            module.register_forward_pre_hook(
                functools.partial(rounded, groups.argsort(stable=True))
            )


@pytest.mark.parametrize("kind", ["awq", "gptq-act-order", "gptq-8-bit", "ct-w8a8", "ct-fp8-block"])
def test_logprobs_match_the_dequantized_model(kind, folder):
    tensors, config = read_sample(kind)
    reference = put_in(folder, tensors, config)
    assert worst_error(folder, reference, backend="reference") < 0.002
    if "fp8" not in kind:
        round_activations(reference, tensors)
    # Now and then an activation rounds the other way, hence the median.
    prompts = [tiny.ids(3, seed) for seed in range(15)]
    results = generate_with_logits(LLM(folder, kv_dtype="fp32"), prompts, greedy(1))
    errors = [logprob_error(reference, p, *r) for p, r in zip(prompts, results, strict=True)]
    assert statistics.median(errors) < 0.002


@pytest.mark.parametrize("block", [(1, 32), None])
def test_a_quantized_embedding_and_head(block, folder):
    reference = put_in(folder, *by_transformers(folder, block, ["model.embed_tokens", "lm_head"]))
    assert worst_error(folder, reference, kv_dtype="fp32") < 0.002


def test_gptq_has_one_layout_for_linear_and_conv1d(tmp_path):
    sample, config = read_sample("gptq-v1")
    module = "transformer.h.0.mlp.c_proj"
    tensors = {k.replace(DOWN, module): tensor for k, tensor in sample.items() if DOWN in k}
    tensors[f"{module}.dequantized"] = tensors[f"{module}.dequantized"].t().contiguous()
    reference = put_in(
        tiny.build(tmp_path, "gpt2", n_embd=64, n_inner=96, n_head=2), tensors, config
    )
    assert worst_error(tmp_path, reference, backend="reference") < 0.002


def test_a_reply_has_the_same_bits_alone_and_in_a_crowd(folder):
    put_in(folder, *read_sample("gptq-act-order"))
    prompts = [tiny.ids(length, seed=length) for length in (40, 3, 17)]
    (_, alone), (_, crowded) = (
        generate_with_logits(LLM(folder), some, greedy(6))[0] for some in (prompts[:1], prompts)
    )
    assert torch.equal(alone, crowded)


def test_a_float_precision_dequantizes(folder, floats, state_dir):
    reference = put_in(folder, *read_sample("awq"))
    assert worst_error(folder, reference, precision="fp32") < 0.002
    assert 1e-4 < worst_error(folder, reference, precision="fp32", arithmetic="int16") < 0.05
    quantized, original = (prepare(1, str(each), None, state_dir) for each in (folder, floats))
    assert weight_bytes(quantized, "fp16") == weight_bytes(original, "fp16")
    size = (folder / "model.safetensors").stat().st_size
    assert weight_bytes(quantized, "auto") == pytest.approx(size, rel=0.02)
    for precision, named in (("auto", "awq"), ("fp16", "fp16")):
        assert LLM(folder, precision=precision)._ring.worker.loaded.main.precision == named


@pytest.mark.parametrize("setting", [{"precision": "int4"}, {"arithmetic": "int16"}])
def test_a_setting_that_cannot_hold_is_refused(setting, folder):
    put_in(folder, *read_sample("awq"))
    with pytest.raises(SettingsError, match=f"quantized with awq.*{next(iter(setting))} = int"):
        LLM(folder, **setting)


def compressed(format="pack-quantized", **weights):
    group = {"weights": {"num_bits": 4, "type": "int", "strategy": "channel"} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}}


AWQ, GPTQ = ({"quant_method": name, "bits": 4, "group_size": 128} for name in ("awq", "gptq"))
REFUSED = {
    "with bitsandbytes": {"quant_method": "bitsandbytes", "load_in_4bit": True},
    "a method that config.json does not name": {"bits": 4, "group_size": 64},
    "AWQ's gemv packing": AWQ | {"version": "GEMV"},
    "AWQ's llm-awq packing": AWQ | {"backend": "llm-awq"},
    "8-bit awq": AWQ | {"bits": 8},
    "3-bit gptq": GPTQ | {"bits": 3},
    "2-bit gptq": GPTQ | {"dynamic": {"-:.*up": {}, "+:.*down": {"bits": 2}}},
    "groups of 16 inputs": GPTQ | {"group_size": 16},
    "GPTQ's marlin packing": GPTQ | {"checkpoint_format": "marlin"},
    "codes packed in int16": GPTQ | {"pack_dtype": "int16"},
    "gptq and its rotation": GPTQ | {"meta": {"rotation": "hadamard"}},
    "the nvfp4-pack-quantized format": compressed("nvfp4-pack-quantized", type="float"),
    "int2 weights": compressed(num_bits=2),
    "groups of 48 inputs": compressed(strategy="group", group_size=48),
    r"sparsity \(sparse-24-bitmask\)": compressed()
    | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "with transforms": compressed() | {"transform_config": {"config_groups": {"u": {}}}},
    "FP8 in the e5m2 format": {"quant_method": "fp8", "fmt": "e5m2"},
    "Model Optimizer's NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "quantization config of .* is not usable": GPTQ | {"group_size": "all"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_cause_and_needs_no_weights(message, folder, state_dir):
    tiny.edit_json(folder / "config.json", quantization_config=REFUSED[message])
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=message):
        prepare(1, str(folder), None, state_dir)


def test_transformers_layers_take_no_quantized_checkpoint(folder, state_dir):
    tiny.edit_json(folder / "config.json", quantization_config=AWQ, hidden_act="relu")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="with awq, but llama runs on transformers' layers"):
        prepare(1, str(folder), None, state_dir)


DAMAGE = {
    "has no tensor layers.0.mlp.down_proj.qzeros": ("qzeros", lambda _: None),
    r"qweight is \[11, 64\], but config.json implies \[12, 64\]": ("qweight", lambda t: t[1:]),
    "qweight is torch.float32": ("qweight", lambda tensor: tensor.float()),
    r"has \[63, 3\] scales": ("scales", lambda tensor: tensor[:, 1:].contiguous()),
    "does not give each group 32 inputs": ("g_idx", torch.zeros_like),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_module_is_named(message, folder):
    tensors, config = read_sample("gptq-v1")
    part, change = DAMAGE[message]
    if (changed := change(tensors.pop(f"{DOWN}.{part}"))) is not None:
        tensors[f"{DOWN}.{part}"] = changed
    put_in(folder, tensors, config)
    with pytest.raises(ModelError, match=message):
        LLM(folder, backend="reference")
