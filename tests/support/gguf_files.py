"""Tiny GGUF files, written by the gguf package as llama.cpp's converter would write them."""

import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType

from tests.support import tiny
from tests.support.engine import oracle

ARCHITECTURES = {"mistral": "llama", "phi": "phi2", "gemma3_text": "gemma3"}
ARCHITECTURES |= {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}
ARCHITECTURES |= {"gemma4_text": "gemma4"}
INTERLEAVED = ("llama", "granite", "granitemoe", "smollm3")  # their Q and K rows are permuted
# By how a parameter's name ends. The converter names these in code, and not by its table.
RENAMED = {
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.weight": "ffn_gate_inp.weight",
    "router.proj.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
# By the last word of a tensor's name, with "" for all others.
Q4_K_M = {"": Kind.Q4_K, "attn_v": Kind.Q6_K, "ffn_down": Kind.Q6_K, "token_embd": Kind.Q6_K}
# Where a block has its float16 scales, for the types that the package cannot quantize.
SCALES_AT = {
    Kind.Q2_K: (80, 82),
    Kind.Q3_K: (108,),
    Kind.Q4_K: (0, 2),
    Kind.Q5_K: (0, 2),
    Kind.Q6_K: (208,),
    Kind.IQ4_NL: (0,),
    Kind.IQ4_XS: (0,),
    Kind.IQ3_S: (0,),
}


def encode(weight, kind, seed=0):
    """Return a row of bytes for each output: `weight` itself, or random codes of about its size."""
    if kind not in SCALES_AT:
        return gguf.quantize(weight, kind).view(np.uint8)
    random = np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (weight.size // weights, size), np.uint8)
    scales = random.uniform(0.5, 1, (len(blocks), 1)) * random.choice([-1, 1], (len(blocks), 1))
    for _ in range(2):
        for at in SCALES_AT[kind]:
            blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
        scales *= weight.std() / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(len(weight), -1)


def convert(folder, path, kinds=None, metadata=None, tensors=None, **options):
    """Write the model in `folder` to `path`. Return it, with the weights that the file holds.

    `metadata` and `tensors` replace the model's own, and a value of None removes one.
    """
    model = oracle(folder)
    name = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    keys = _gemma4_sizes(model.config) if name == "gemma4" else sizes(model.config)
    own = {f"{name}.{key}": value for key, value in keys.items()}
    tensors = _tensors(model, name, {"": Kind.F32} | (kinds or {})) | (tensors or {})
    write(path, name, own | vocabulary() | (metadata or {}), tensors, **options)
    return model


def write(path, architecture, metadata, tensors, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, stored in tensors.items():
        if stored is not None:
            writer.add_tensor(name, stored[0], raw_dtype=stored[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def vocabulary():
    """That of `tiny.tokenizer`, padded to the model's size."""
    ids = tiny.tokenizer().get_vocab()
    tokens = sorted(ids, key=ids.get)
    kinds = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    kinds += [TokenType.NORMAL] * (len(tokens) - len(kinds))
    padding = [f"[PAD{number}]" for number in range(len(tokens), tiny.VOCAB_SIZE)]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.scores": [-float(number) for number in range(tiny.VOCAB_SIZE)],
        "tokenizer.ggml.token_type": list(map(int, kinds + [TokenType.UNUSED] * len(padding))),
    }


def sizes(config):
    ropes = getattr(config, "rope_parameters", {})
    rope = ropes.get("full_attention", ropes)
    head = getattr(config, "head_dim", None)
    scaled = rope.get("rope_type") in ("linear", "yarn")
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": getattr(config, "num_key_value_heads", None),
        "attention.key_length": head,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "attention.layer_norm_epsilon": 1e-5,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.dimension_count": head and int(head * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": rope.get("rope_theta"),
        "rope.freq_base_swa": ropes.get("sliding_attention", {}).get("rope_theta"),
        "rope.scaling.type": rope["rope_type"] if scaled else None,
        "rope.scaling.factor": rope["factor"] if scaled else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "expert_count": _first(config, "num_local_experts", "num_experts"),
        "expert_used_count": _first(config, "num_experts_per_tok", "top_k_experts"),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "embedding_scale": getattr(config, "embedding_multiplier", None),
        "attention.scale": getattr(config, "attention_multiplier", None),
        "residual_scale": getattr(config, "residual_multiplier", None),
        "logit_scale": getattr(config, "logits_scaling", None),
    }


def _first(config, *names):
    return next((getattr(config, name) for name in names if hasattr(config, name)), None)


def _gemma4_sizes(config):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    return sizes(config.per_layer_config["full_attention"]) | {
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.key_length_swa": layers[0].head_dim,
        "attention.sliding_window_pattern": [k == "sliding_attention" for k in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "rope.dimension_count": layers[-1].head_dim,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "final_logit_softcapping": config.final_logit_softcapping,
    }


def _tensors(model, architecture, kinds):
    tensors = {}
    for name, weight in _weights(model, architecture):
        word = name.split(".")[-2]
        is_matrix = weight.ndim > 1 and name.endswith("weight") and word != "ffn_gate_inp"
        kind = kinds.get(word, kinds[""]) if is_matrix else Kind.F32
        data = weight.copy()
        if is_matrix:
            data = encode(data.reshape(-1, data.shape[-1]), kind, len(tensors))
            data = data.reshape(*weight.shape[:-1], -1)
            weight[:] = gguf.dequantize(data, kind)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            data += 1
        if architecture in INTERLEAVED and word in ("attn_q", "attn_k"):
            halves = data.reshape(-1, 2, model.config.head_dim // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        tensors[name] = (data, kind)
    return tensors | {name: (np.float32(each), Kind.F32) for name, each in _rope_factors(model)}


def _weights(model, architecture):
    """Yield each stored name, with a view of the model's weights as the converter lays them out."""
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    scalars = [(name, each) for name, each in model.named_buffers() if "layer_scalar" in name]
    for name, parameter in (*model.named_parameters(), *scalars):
        weight = parameter.data.numpy()
        layer = re.sub(r"\D*(\d+).*", r"blk.\1.", name)
        if ".experts." in name:
            for stored, part in experts(name, weight, architecture).items():
                yield layer + stored, part
        elif own := [stored for end, stored in RENAMED.items() if name.endswith(end)]:
            yield layer + own[0], weight
        else:
            transposed = architecture == "gpt2" and ".c_" in name
            yield names.get_name(name, (".weight", ".bias")), weight.T if transposed else weight


def experts(name, weight, architecture):
    end = "bias" if name.endswith("bias") else "weight"
    if architecture == "gpt-oss" and end == "weight":
        weight = weight.swapaxes(1, 2)
    if "down_proj" in name:
        return {f"ffn_down_exps.{end}": weight}
    if architecture == "gemma4":
        return {"ffn_gate_up_exps.weight": weight}
    alternating = weight[:, ::2], weight[:, 1::2]
    gate, up = alternating if architecture == "gpt-oss" else np.split(weight, 2, axis=1)
    return {f"ffn_gate_exps.{end}": gate, f"ffn_up_exps.{end}": up}


def _rope_factors(model):
    ropes = getattr(model.config, "rope_parameters", {})
    rope = ropes.get("full_attention", ropes)
    if rope.get("rope_type") == "llama3":
        exponents = torch.arange(0, model.config.head_dim, 2) / model.config.head_dim
        plain = rope["rope_theta"] ** -exponents
        yield "rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy()
    elif rope.get("rope_type") == "proportional":
        turning = model.model.rotary_emb.full_attention_inv_freq.numpy() > 0
        yield "rope_freqs.weight", np.where(turning, 1, 1e30)
    elif rope.get("rope_type") == "longrope":
        yield "rope_factors_long.weight", rope["long_factor"]
        yield "rope_factors_short.weight", rope["short_factor"]
