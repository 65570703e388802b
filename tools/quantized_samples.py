#!/usr/bin/env python3
"""Quantize a model with each format's own library, and keep what that library reads back.

    python tools/quantized_samples.py awq gptq-v1       # rewrite these in tests/samples/quantized
    python tools/quantized_samples.py awq --model HuggingFaceTB/SmolLM2-135M-Instruct --out DIR

A sample has the tensors of the modules that were quantized, each module's `dequantized` weight in
float32, and the `quantization_config` as metadata. The libraries are no dependencies of ours:

    awq       autoawq 0.2.9
    gptq-*    gptqmodel 7.7.0
    ct-*      compressed-tensors 0.21.0; for ct-g-idx 0.12.2, as later ones dropped g_idx
"""

import argparse
import functools
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support import quantized_checkpoints as samples
from tests.support import tiny


def bare_package(name):
    """Let a package's modules be imported without its `__init__`, which needs much else."""
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def awq(model, names):
    bare_package("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    tensors = {}
    for name in names:
        linear = model.get_submodule(name)
        scales, zeros = rounded_in_place(linear, 4, torch.arange(linear.in_features) // 32, False)
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.t(), zeros=zeros.t())
        read = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32)
        tensors[name] = packed.state_dict() | {"dequantized": read.t()}
    return tensors, transformers.AwqConfig(group_size=32).to_dict()


def gptq(model, names, bits, group_size, sym, desc_act=False, version=1):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    rule = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    config = QuantizeConfig(**rule, format="gptq" if version == 1 else "gptq_v2")
    tensors = {}
    for name in names:
        linear = model.get_submodule(name)
        outputs, inputs = linear.weight.shape
        groups = input_groups(name, inputs, group_size, desc_act)
        scales, zeros = rounded_in_place(linear, bits, groups, sym)
        packed = TorchLinear(**rule, in_features=inputs, out_features=outputs, bias=False)
        packed.pack_original(linear, scales, zeros, groups)
        stored = packed.scales
        packed.scales = stored.float()
        read = super(TorchLinear, packed).dequantize_weight()
        packed.scales = stored
        if version == 1:
            convert_gptq_v2_to_v1_format_module(packed, config)
        tensors[name] = packed.state_dict() | {"dequantized": read.t()}
    return tensors, config.to_dict()


def input_groups(name, inputs, size, shuffled):
    """Modules that read the same inputs get the same order, as from GPTQ's calibration."""
    groups = torch.arange(inputs, dtype=torch.int32) // (inputs if size == -1 else size)
    seed = torch.Generator().manual_seed(inputs + ("mlp" in name))
    return groups[torch.randperm(inputs, generator=seed)] if shuffled else groups


def rounded_in_place(linear, bits, groups, symmetric):
    """Round to the nearest level, where the libraries would calibrate. Return scales and zeros."""
    weight, top = linear.weight.data, 2**bits - 1
    parts = [weight[:, groups == group] for group in groups.unique()]
    high = torch.stack([part.amax(1) for part in parts], 1).clamp(min=0)
    low = torch.stack([part.amin(1) for part in parts], 1).clamp(max=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    scale, zero = scales[:, groups], zeros[:, groups]
    weight.copy_((((weight / scale).round() + zero).clamp(0, top) - zero) * scale)
    return scales, zeros


def compressed(model, names, activations=None, **weights):
    from compressed_tensors import ModelCompressor, quantization

    scheme = {"targets": names, "weights": weights, "input_activations": activations}
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme})
    quantization.apply_quantization_config(model.bfloat16(), config)
    for name in names:
        observe(name, model.get_submodule(name))
    older = "actorder" in weights
    options = {"quantization_format": "pack-quantized"} if older else {}
    compressor = ModelCompressor.from_pretrained_model(model, **options)
    compressor.compress_model(model)
    tensors = {name: dict(model.get_submodule(name).state_dict()) for name in names}
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        compressor.update_config(folder)
        saved = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    for name in names:
        module = model.get_submodule(name)
        module.weight_scale = torch.nn.Parameter(module.weight_scale.float(), requires_grad=False)
    compressor.decompress_model(model)
    for name in names:
        tensors[name]["dequantized"] = model.get_submodule(name).weight.data
    return tensors, saved


def observe(name, module):
    """Set a module's scales from its extremes, as llm-compressor's observer would."""
    from compressed_tensors.quantization.utils import calculate_qparams

    rule, weight = module.quantization_scheme.weights, module.weight.data
    if rule.actorder:
        module.weight_g_idx.data = input_groups(name, weight.shape[1], rule.group_size, True)
        weight = weight[:, module.weight_g_idx.argsort()]
    shape = module.weight_scale.shape
    rows, columns = shape if len(shape) == 2 else (1, 1)
    height, width = rule.block_structure or (len(weight) // rows, weight.shape[1] // columns)
    cells = [cell for band in weight.split(height) for cell in band.split(width, 1)]
    low, high = (
        torch.stack(each).view(shape) for each in zip(*map(torch.aminmax, cells), strict=True)
    )
    scales, zeros = calculate_qparams(low, high, rule)
    module.weight_scale.data.copy_(scales)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zeros)
    if hasattr(module, "input_scale"):
        module.input_scale.data.fill_(0.5)


def recipe(function, **options):
    return functools.partial(function, **options)


INT8 = {"num_bits": 8, "strategy": "token", "dynamic": True}
FP8 = {"num_bits": 8, "type": "float"}
RECIPES = {
    "awq": awq,
    "gptq-v1": recipe(gptq, bits=4, group_size=32, sym=True),
    "gptq-act-order": recipe(gptq, bits=4, group_size=64, sym=False, desc_act=True),
    "gptq-v2": recipe(gptq, bits=4, group_size=-1, sym=False, version=2),
    "gptq-8-bit": recipe(gptq, bits=8, group_size=32, sym=False),
    "ct-w4a16": recipe(compressed, num_bits=4, group_size=32),
    "ct-w4a16-asymmetric": recipe(compressed, num_bits=4, group_size=32, symmetric=False),
    "ct-g-idx": recipe(compressed, num_bits=4, group_size=32, actorder="group"),
    "ct-w8a16": recipe(compressed, num_bits=8, strategy="channel"),
    "ct-w8a8": recipe(compressed, activations=INT8, strategy="channel", symmetric=False),
    "ct-fp8-tensor": recipe(compressed, activations=FP8, **FP8, strategy="tensor"),
    "ct-fp8-channel": recipe(compressed, activations=FP8, **FP8, strategy="channel"),
    "ct-fp8-block": recipe(
        compressed, activations=FP8, **FP8, strategy="block", block_structure=[48, 64]
    ),
}
WHOLE = ("awq", "gptq-act-order")  # to keep the samples small, the others have two modules


def tiny_model():
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tiny.build(Path(folder), **samples.LLAMA)
        )
    for name in samples.TWO_MODULES:  # rows whose zero points are the lowest and the highest
        weight = model.get_submodule(name).weight.data
        weight[1], weight[2] = weight[1].abs(), -weight[2].abs()
    return model


@torch.no_grad()
def write(kind, model_name, folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(model_name, dtype=torch.float32) if model_name else tiny_model()
    names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    modules, config = RECIPES[kind](
        model, names if model_name or kind in WHOLE else samples.TWO_MODULES
    )
    config.pop("meta", None)  # GPTQModel's notes on its own run
    tensors = {
        f"{name}.{part}": tensor.contiguous()
        for name, parts in modules.items()
        for part, tensor in parts.items()
    }
    save_file(tensors, folder / f"{kind}.safetensors", {"config": json.dumps(config)})


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kinds", nargs="+", choices=RECIPES)
    parser.add_argument("--model", help="a real model, in place of the tests' tiny one")
    parser.add_argument("--out", type=Path, default=samples.FOLDER)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for kind in options.kinds:
        write(kind, options.model, options.out)


if __name__ == "__main__":
    main()
