"""Tiny random checkpoints, built by transformers. Odd sizes, and no weight left trivial."""

import copy
import json
import string

import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["My", "dog", "likes", "to", "play"]
VOCAB_SIZE = 401  # more than the tokenizer has: a padded vocabulary

LLAMA = {
    "hidden_size": 54,
    "intermediate_size": 83,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 256,
}
GPT2 = {"n_embd": 39, "n_inner": 70, "n_layer": 2, "n_head": 3, "n_positions": 256}
# Each window is shorter than the tests' prompts, and ends inside a block.
MIXED_WINDOWS = {"sliding_window": 41, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA3 = LLAMA | MIXED_WINDOWS | {"query_pre_attn_scalar": 7, "pad_token_id": 0}
GEMMA3["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
EYES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
GRANITE = LLAMA | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "rms_norm_eps": 0.05}
GRANITE |= {"residual_multiplier": 0.4, "logits_scaling": 1.5}
GEMMA4 = LLAMA | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *MIXED_WINDOWS["layer_types"] * 2],
    "sliding_window": 41,
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 11,
    "vocab_size": VOCAB_SIZE,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "final_logit_softcapping": 5.0,
    "rms_norm_eps": 0.01,
}
GEMMA4_MIXTURE = MIXED_WINDOWS | {
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 21,
}
EARS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 8}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
QWEN3_5 = LLAMA | HYBRID | {"head_dim": 24, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
QWEN3_5 |= {"linear_key_head_dim": 37, "linear_value_head_dim": 11}
QWEN3_5_MOE = QWEN3_5 | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
QWEN3_5_MOE["shared_expert_intermediate_size"] = 35
MAMBA = {"mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 13, "mamba_chunk_size": 64}
LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 7}
HYBRIDS = {
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_next": QWEN3_5_MOE,
    "lfm2": LLAMA | HYBRID | LFM2,
    "granitemoehybrid": GRANITE | EXPERTS | HYBRID | MAMBA | {"shared_intermediate_size": 35},
}
KINDS = HYBRIDS | {
    "gpt2": GPT2,
    "mistral": LLAMA | {"sliding_window": 19},
    "qwen2": LLAMA | MIXED_WINDOWS | {"use_sliding_window": True},
    "qwen3": LLAMA | MIXED_WINDOWS | {"use_sliding_window": True},
    "phi": LLAMA | {"hidden_size": 90, "head_dim": 15, "partial_rotary_factor": 0.4},
    "gemma3_text": GEMMA3,
    "gemma3": {"text_config": GEMMA3 | {"vocab_size": VOCAB_SIZE}, "vision_config": EYES},
    "gemma4_text": GEMMA4,
    "gemma4": {
        "text_config": GEMMA4,
        "vision_config": EYES | {"num_key_value_heads": 1, "position_embedding_size": 8},
        "audio_config": EARS,
    },
    "mixtral": LLAMA | EXPERTS | {"sliding_window": 19},
    "qwen3_moe": LLAMA
    | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
    | {"num_hidden_layers": 3, "mlp_only_layers": [1]}
    | {"use_sliding_window": True, "sliding_window": 41},
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS,
    # As in the published models, the experts' down projections are square.
    "gpt_oss": LLAMA | MIXED_WINDOWS | EXPERTS | {"intermediate_size": 54},
    "phi3": LLAMA
    | {"hidden_size": 48, "head_dim": 8, "partial_rotary_factor": 0.75}
    | {"sliding_window": 19, "pad_token_id": 0},
    "smollm3": LLAMA
    | MIXED_WINDOWS
    | {"use_sliding_window": True, "no_rope_layers": [0, 1], "pad_token_id": 0},
    "gemma2": LLAMA
    | MIXED_WINDOWS
    | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gpt_neox": LLAMA | {"hidden_size": 96, "head_dim": 16},
}


def tokenizer():
    """SentencePiece style: a BOS, a mark for spaces, and byte fallback."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *string.ascii_letters]
    merges = []
    for word in WORDS:
        for end in range(len(word)):
            if (piece := "▁" + word[: end + 1]) not in pieces:
                pieces.append(piece)
                merges.append((piece[:-1], piece[-1]))
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)


def build(
    folder,
    kind="llama",
    dtype=torch.float32,
    generation=None,
    shard="1GB",
    deviation=0.25,
    **config,
):
    torch.manual_seed(0)
    sizes = copy.deepcopy(KINDS.get(kind, LLAMA))
    common = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **common | sizes | config)
    )
    for name, weight in model.named_parameters():
        is_scale = weight.ndim == 1 and name.endswith(("weight", "scale"))
        weight.data.normal_(1 if is_scale else 0, deviation)
        if name.endswith("A_log"):  # from heads that remember many blocks, to one that forgets
            weight.data += torch.linspace(-6, 0, len(weight))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.4, 0.9)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer().save_pretrained(folder)
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def ids(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, 300, (count,), generator=generator).tolist()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
