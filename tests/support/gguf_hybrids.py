"""Tiny hybrids as GGUF files in float32, laid out as llama.cpp's converter lays them out."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from tests.support import gguf_files
from tests.support.engine import oracle

ARCHITECTURES = {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "lfm2": "lfm2"}
ARCHITECTURES |= {"qwen3_next": "qwen3next", "granitemoehybrid": "granitehybrid"}
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def convert(folder, path, change=None, metadata=None):
    """Write the model in `folder` to `path`, after `change` to its tensors. Return the model."""
    model = oracle(folder)
    config = model.config
    name = ARCHITECTURES[config.model_type]
    tensors = {}
    for stored, weight in _weights(model, name):
        tensors[stored] = _as_converted(stored, weight, name, config)
    if change:
        change(tensors, config)
    own = {f"{name}.{key}": value for key, value in (_sizes(config) | (metadata or {})).items()}
    stored = {key: (np.ascontiguousarray(each), Kind.F32) for key, each in tensors.items()}
    gguf_files.write(path, name, own | gguf_files.vocabulary(), stored)
    return model


def join_projections(tensors, config):
    for layer in _recurrent_layers(config):
        for joined, parts in JOINED.items():
            both = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            tensors[f"blk.{layer}.{joined}.weight"] = np.concatenate(both)


def split_qkvz(tensors, config):
    shared = config.linear_num_value_heads // config.linear_num_key_heads
    sizes = [config.linear_key_head_dim] * 2 + [config.linear_value_head_dim * shared]
    for layer in _recurrent_layers(config):
        whole = tensors.pop(f"blk.{layer}.ssm_in.weight")
        by_head = whole.reshape(config.linear_num_key_heads, -1, config.hidden_size)
        *qkv, z = (np.concatenate(each) for each in np.split(by_head, np.cumsum(sizes), axis=1))
        tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(qkv)
        tensors[f"blk.{layer}.attn_gate.weight"] = z


def _recurrent_layers(config):
    return [layer for layer, kind in enumerate(config.layer_types) if kind != "full_attention"]


def _sizes(config):
    kv_heads = [config.num_key_value_heads * (k == "full_attention") for k in config.layer_types]
    sizes = gguf_files.sizes(config) | {"attention.head_count_kv": kv_heads}
    if config.model_type == "lfm2":
        own = {"shortconv.l_cache": config.conv_L_cache}
        return sizes | own | {"attention.layer_norm_rms_epsilon": config.norm_eps}
    if config.model_type == "granitemoehybrid":
        names = "mamba_d_conv mamba_d_state mamba_n_groups mamba_n_heads mamba_d_head"
        sizes["rope.scaling.finetuned"] = False
    else:
        names = "linear_conv_kernel_dim linear_key_head_dim linear_num_key_heads"
        names += " linear_num_value_heads linear_value_head_dim"
    *values, heads, head_size = (getattr(config, name) for name in names.split())
    keys = ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
    pairs = zip(keys, (*values, heads, heads * head_size), strict=True)
    return sizes | {f"ssm.{key}": value for key, value in pairs}


def _weights(model, architecture):
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    shared = "_shexp" if getattr(model.config, "num_local_experts", 0) else ""
    for name, parameter in model.named_parameters():
        weight, layer = parameter.data.numpy(), f"blk.{name.partition('layers.')[2][:1]}."
        if ".experts." in name:
            parts = gguf_files.experts(name, weight, architecture)
        elif "shared_mlp.input" in name:
            gate, up = np.split(weight, 2)
            parts = {f"ffn_gate{shared}.weight": gate, f"ffn_up{shared}.weight": up}
        elif "shared_mlp" in name:
            parts = {f"ffn_down{shared}.weight": weight}
        elif name.endswith("router.weight"):
            parts = {"ffn_gate_inp.weight": weight}
        else:
            name = name.replace("dt_bias", "dt_proj.bias")
            layer, parts = "", {names.get_name(name, (".weight", ".bias")): weight}
        yield from ((layer + stored, part) for stored, part in parts.items())


def _as_converted(name, weight, architecture, config):
    word = name.split(".")[2] if name.startswith("blk") else name.split(".")[0]
    weight = -np.exp(weight.squeeze()) if word == "ssm_a" else weight.squeeze()
    if architecture.startswith("qwen") and word.endswith("norm") and word != "ssm_norm":
        return weight + 1
    if architecture.startswith("qwen35"):
        return _with_tiled_heads(word, weight, config)
    if architecture == "granitehybrid" and word in ("attn_q", "attn_k"):
        halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
        return halves.swapaxes(1, 2).reshape(weight.shape)
    if architecture == "granitehybrid" and word in ("ssm_a", "ssm_d", "ssm_norm"):
        return weight.reshape(config.mamba_n_groups if word == "ssm_norm" else len(weight), -1)
    return weight


def _with_tiled_heads(word, weight, config):
    """Put each key head's first value head first, then each one's second, and so on."""
    heads = config.linear_num_value_heads
    if word == "ssm_out":
        return _with_tiled_heads("attn_gate", weight.T, config).T
    if word in ("attn_qkv", "attn_gate", "ssm_conv1d"):
        rows = heads * config.linear_value_head_dim
    elif word in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        rows = heads
    else:
        return weight
    order = np.arange(-rows, 0).reshape(config.linear_num_key_heads, -1, rows // heads)
    return np.concatenate([weight[:-rows], weight[order.swapaxes(0, 1).ravel()]])
