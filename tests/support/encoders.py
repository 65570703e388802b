"""Tiny random encoders and classifiers, as transformers saves them and as GGUF files."""

import json
import string

import gguf
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType
from safetensors.numpy import load_file

from tests.support import gguf_files, tiny

SIZES = {
    "hidden_size": 60,
    "intermediate_size": 83,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 200,
    "vocab_size": 70,
}
KINDS = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "distilbert": {"hidden_dim": 83},
    "mpnet": {},
    "modernbert": {"num_hidden_layers": 4, "local_attention": 18, "classifier_pooling": "mean"},
    "nomic_bert": {},
}
PIECES = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), "dog"]
TEXTS = ["dog", "My dog likes to play", "the quick brown fox jumps over the lazy dog " * 5]


def tokenizer(kind, **options):
    """WordPiece for all, with RoBERTa's kin given its padding id and no token types."""
    specials = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
    if kind not in ("bert", "nomic_bert"):
        options["model_input_names"] = ["input_ids", "attention_mask"]
    vocab = {piece: index for index, piece in enumerate(specials + PIECES)}
    return transformers.BertTokenizer(vocab=vocab, **options)


def build(folder, kind="bert", labels=0, **config):
    """With `labels`, it is a classifier."""
    torch.manual_seed(0)
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    ids |= {"cls_token_id": 0, "sep_token_id": 2}
    if labels:
        config["id2label"] = {index: f"class {index}" for index in range(labels)}
    hf = transformers.AutoConfig.for_model(kind, **ids | SIZES | KINDS[kind] | config)
    auto = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    model = auto.from_config(hf)
    for name, weight in model.named_parameters():
        weight.data.normal_(1 if weight.ndim == 1 and name.endswith("weight") else 0, 0.2)
    model.save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    return folder


def build_qwen3(folder):
    """A decoder whose tokenizer has the words that Qwen3's rerankers need."""
    tiny.build(folder, "qwen3", max_position_embeddings=1024, tie_word_embeddings=True)
    words = tiny.tokenizer()
    words.add_tokens(["yes", "no", "<|im_start|>", "<|im_end|>"])
    words.save_pretrained(folder)
    return folder


def convert(folder, path, architecture, **metadata):
    """Write a checkpoint from `build` as llama.cpp's converter does."""
    config = json.loads((folder / "config.json").read_text())
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(known[architecture], config["num_hidden_layers"])
    tensors = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("bert.").removeprefix("roberta.").removeprefix("model.")
        if name.startswith("pooler."):
            continue
        if "position_embeddings" in name and "roberta" in config["model_type"]:
            weight = weight[2:]
        if name.rpartition(".")[0] == "classifier":
            name = name.replace("classifier", "classifier.out_proj")
        tensors[table.get_name(name, (".weight", ".bias"))] = (weight, Kind.F32)
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": config.get("layer_norm_eps") or config["norm_eps"],
        "attention.causal": False,
    }
    own = {f"{architecture}.{key}": value for key, value in (keys | metadata).items()}
    return gguf_files.write(path, architecture, own | _vocabulary(), tensors)


def _vocabulary():
    marked = [piece[2:] if piece.startswith("##") else f"▁{piece}" for piece in PIECES]
    kinds = [TokenType.CONTROL] * 5 + [TokenType.NORMAL] * len(marked)
    fields = {
        "model": "bert",
        "tokens": ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *marked],
        "token_type": list(map(int, kinds)),
        "bos_token_id": 0,
        "seperator_token_id": 2,
        "unknown_token_id": 3,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
