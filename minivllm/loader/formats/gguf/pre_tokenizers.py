"""How each byte-level vocabulary cuts text into words. A GGUF file holds only the name."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is taken without merging
    add_bos: bool = False  # unless the file says


CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
UPPER = r"[\p{L}\p{M}&&[^a-z]]"  # llama.cpp knows the case of ASCII letters only
LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
CASED_WORD = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"
DIGIT = r"\p{N}"
DIGITS = r"\p{N}{1,3}"
THREE_DIGITS = "[0-9][0-9][0-9]"
GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{SYMBOLS}|\s+(?!\S)"
LLAMA3 = rf"{CONTRACTION}|{LEAD}\p{{L}}+|{DIGITS}|{SYMBOLS}[\r\n]*|{SPACES}"
QWEN2 = LLAMA3.replace(DIGITS, DIGIT)
QWEN35 = rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*"
TEKKEN = rf"{CASED_WORD}|{DIGIT}|{SYMBOLS}[\r\n/]*|{SPACES}"
GPT4O = rf"(?:{CASED_WORD}){CONTRACTION}?|{DIGITS}|{SYMBOLS}[\r\n/]*|{SPACES}"
SEED_CODER = QWEN2.replace(rf"{SYMBOLS}[\r\n]*", SYMBOLS)
BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
CASED_LETTERS = r"\s?[\p{Lu}\p{Ll}\p{Lt}]+"
MARKS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", THREE_DIGITS)),
    "gpt-2 phi-2 mpt olmo jais trillion gigachat a.x-4.0 mellum granite-docling exaone4": (
        PreTokenizer((GPT2,))
    ),
    "roberta-bpe modern-bert": PreTokenizer((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((DIGIT, GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": PreTokenizer((LLAMA3,), True, True),
    "dbrx smaug-bpe": PreTokenizer((LLAMA3,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo": PreTokenizer((QWEN2,)),
    "qwen35": PreTokenizer((f"{QWEN35}|{SPACES}",)),
    "tekken pixtral": PreTokenizer((TEKKEN,), True, True),
    "gpt-4o llama4 kanana2": PreTokenizer((GPT4O,)),
    "seed-coder": PreTokenizer((SEED_CODER,)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, THREE_DIGITS)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, DIGIT)),
    "deepseek-llm": PreTokenizer((r"[\r\n]", CASED_LETTERS, MARKS, r"\s+\z", CJK, r"\p{N}+")),
    "bloom poro-chat gpt3-finnish": PreTokenizer((BLOOM,)),
    "viking": PreTokenizer((BLOOM, DIGIT)),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
