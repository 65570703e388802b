"""The tokenizer that is built from a GGUF file, against the one that the file was made from."""

import json

import pytest
import transformers
from gguf import TokenType

from minivllm import ModelError
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from minivllm.loader.formats.gguf.vocabulary import Vocabulary
from tests.support import gguf_files, tiny

TEXTS = [
    "My dog likes to play",
    "I'LL say he's 12345 years old, in 2024!?\r\n\r\n\tdef f(x):\n        return x  ",
    "naïve Привет 你好 🦙\u00a0",
]
TINY_BYTES = {"model": "gpt2", "tokens": ["a", "b", "ab", "ba", "<s>"], "merges": ["a b"]}


@pytest.fixture
def read(tmp_path):
    def read(base=None, **keys):
        metadata = (base or {}) | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        path = gguf_files.write(tmp_path / "vocabulary.gguf", "llama", metadata, {})
        return Vocabulary(Checkpoint([path], vocabulary=True))

    return read


@pytest.mark.parametrize(("model", "pre"), [(tiny.SMOL, "smollm"), ("gpt2", "gpt-2")])
def test_byte_level_ids(read, model, pre):
    original = transformers.AutoTokenizer.from_pretrained(model)
    ids = original.get_vocab()
    tokens = sorted(ids, key=ids.get)
    kinds = [TokenType.NORMAL] * len(tokens)
    for number in original.added_tokens_decoder:
        kinds[number] = TokenType.CONTROL
    merges = list(map(" ".join, json.loads(original.backend_tokenizer.to_str())["model"]["merges"]))
    keys = {"tokens": tokens, "merges": merges, "token_type": list(map(int, kinds))}
    tokenizer = read(model="gpt2", pre=pre, **keys).tokenizer()
    for text in (*TEXTS, "<|im_start|>user\nHi<|im_end|>\n<|endoftext|>"):
        assert (found := tokenizer.encode(text).ids) == original.encode(text)
        assert tokenizer.decode(found) == original.decode(found, skip_special_tokens=True)


def test_sentencepiece_ids(read):
    tokenizer = read(gguf_files.vocabulary()).tokenizer()
    for text in TEXTS:
        assert (found := tokenizer.encode(text).ids) == tiny.tokenizer().encode(text)
        assert tokenizer.decode(found) == text


def test_sentencepiece_merges_by_score_and_frames_as_the_file_says(read):
    def tokens(scores, **keys):
        pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "ab", "ba"]
        vocabulary = read(model="llama", tokens=pieces, scores=[0.0] * 6 + scores, **keys)
        return [pieces[number] for number in vocabulary.tokenizer().encode("aba").ids]

    assert tokens([-1.0, -2.0]) == ["<s>", "▁", "ab", "a"]
    bare = {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}
    assert tokens([-2.0, -1.0], **bare) == ["a", "ba", "</s>"]


def test_llama_3_takes_a_whole_word_unmerged_and_adds_a_bos(read):
    def ids(pre):
        return read(**TINY_BYTES, pre=pre, bos_token_id=4).tokenizer().encode("ba").ids

    assert (ids("llama-bpe"), ids("qwen2")) == ([4, 3], [1, 0])


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "He|'|S| fooBar| 12345"),
        ("llama-bpe", "He|'S| fooBar| |123|45"),
        ("qwen2", "He|'S| fooBar| |1|2|3|4|5"),
        ("tekken", "He|'S| foo|Bar| |1|2|3|4|5"),
        ("gpt-4o", "He'S| foo|Bar| |123|45"),
    ],
)
def test_words(read, pre, words):
    found = read(**TINY_BYTES, pre=pre).tokenizer().pre_tokenizer
    pieces = found.pre_tokenize_str(words.replace("|", ""))
    assert "|".join(piece.replace("Ġ", " ") for piece, _ in pieces) == words


def test_every_pre_tokenizer_builds_and_an_unknown_one_is_named(read):
    for pre in PRE_TOKENIZERS:
        assert read(**TINY_BYTES, pre=pre).tokenizer().encode("ab").ids == [2]
    with pytest.raises(ModelError, match="unknown pre-tokenizer 'novel'"):
        read(**TINY_BYTES, pre="novel").tokenizer()


def test_end_tokens_by_role_and_by_name_and_visible_markers(read):
    tokens = [*TINY_BYTES["tokens"], "<|im_end|>", "<think>", "<turn>", "<message>"]
    kinds = [*[TokenType.NORMAL] * 6, TokenType.USER_DEFINED, *[TokenType.CONTROL] * 2]
    keys = {"tokens": tokens, "token_type": list(map(int, kinds)), "pre": "qwen2"}
    vocabulary = read(**TINY_BYTES | keys, eos_token_id=4, eot_token_id=7, eom_token_id=8)
    assert vocabulary.end_tokens() == [4, 7, 8, 5]
    tokenizer = vocabulary.tokenizer()
    assert tokenizer.encode("<think>ab<turn><|im_end|>").ids == [6, 2, 7, 5]
    assert tokenizer.decode([6, 2, 7, 5]) == "<think>ab"


def test_gemma_4_merges_over_space_marks_and_always_has_a_bos(read):
    tokens = ["<bos>", "<turn|>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "\n", "▁a", "\n\n"]
    kinds = [*[TokenType.CONTROL] * 2, TokenType.NORMAL, *[TokenType.BYTE] * 2]
    keys = {"tokens": tokens, "merges": ["▁ a", "\n \n"], "token_type": list(map(int, kinds))}
    vocabulary = read(model="gemma4", bos_token_id=0, add_bos_token=False, **keys)
    tokenizer = vocabulary.tokenizer()
    assert (ids := tokenizer.encode("b a\n\né<turn|>").ids) == [0, 7, 9, 10, 3, 4, 1]
    assert tokenizer.decode([*ids, 2]) == "b a\n\né</s>"
    assert vocabulary.end_tokens() == [1]


def test_a_gpt_oss_reply_goes_on_past_the_end_of_a_message(read):
    tokens = [*TINY_BYTES["tokens"], "<|end|>", "<|channel|>", "<|call|>", "<|return|>"]
    kinds = [*[int(TokenType.NORMAL)] * 5, *[int(TokenType.CONTROL)] * 4]
    keys = TINY_BYTES | {"tokens": tokens, "token_type": kinds, "pre": "gpt-4o"}
    vocabulary = read(**keys, eos_token_id=8, eot_token_id=5)
    assert vocabulary.end_tokens() == [8, 7]
    assert vocabulary.tokenizer().decode([6, 2, 5, 8]) == "<|channel|>ab<|end|>"
    assert read(**keys | {"tokens": tokens[:7]}).end_tokens() == [5]  # as in Phi-3
