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
KINDS = {
    "gpt2": GPT2,
    "mistral": LLAMA | {"sliding_window": 19},
    "qwen2": LLAMA | MIXED_WINDOWS | {"use_sliding_window": True},
    "qwen3": LLAMA | MIXED_WINDOWS | {"use_sliding_window": True},
    "phi": LLAMA | {"hidden_size": 90, "head_dim": 15, "partial_rotary_factor": 0.4},
    "gemma3_text": GEMMA3,
    "gemma3": {"text_config": GEMMA3 | {"vocab_size": VOCAB_SIZE}, "vision_config": EYES},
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
        is_scale = weight.ndim == 1 and name.endswith("weight")
        weight.data.normal_(1 if is_scale else 0, deviation)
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
