"""Checkpoints that hold the modules which tools/quantized_samples.py had the libraries write."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.engine import oracle

FOLDER = Path(__file__).parents[1] / "samples" / "quantized"
KINDS = sorted(path.stem for path in FOLDER.glob("*.safetensors"))
LLAMA = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 32}
LLAMA |= {"num_attention_heads": 1, "num_key_value_heads": 1}
TWO_MODULES = ["model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"]


def read_sample(kind, folder=FOLDER):
    """Return its tensors and its `quantization_config`."""
    path = folder / f"{kind}.safetensors"
    with safe_open(path, "pt") as file:
        return load_file(path), json.loads(file.metadata()["config"])


def put_in(folder, tensors, config):
    """Quantize the checkpoint in `folder`. Return transformers' model of the dequantized values."""
    reference, stored = oracle(folder), load_file(folder / "model.safetensors")
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith(".dequantized")]:
        weight = name.replace(".dequantized", ".weight")
        with torch.no_grad():
            reference.get_parameter(weight).data = tensors.pop(name).clone()
        del stored[weight]
    (folder / "model.safetensors").unlink()  # the reference may still map it
    save_file(stored | tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config=config)
    return reference
