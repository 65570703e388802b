"""An encoder's tokenizer, from a GGUF file: WordPiece, Unigram or BPE, with a frame for pairs."""

from collections.abc import Callable

from gguf import TokenType
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import Unigram, WordPiece
from tokenizers.processors import TemplateProcessing

from minivllm.loader.formats.gguf.vocabulary import KEY, SPACE, Vocabulary

# Unless the file says. llama.cpp spells "seperator" so.
DEFAULT_IDS = {
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
    "t5": {"eos": 1, "unknown": 2},
}


class EncoderVocabulary(Vocabulary):
    def _builders(self) -> dict[str, Callable[[], Tokenizer]]:
        return {"bert": self._word_piece, "t5": self._unigram, "gpt2": self._normalized_byte_level}

    def _id_of(self, role: str) -> int | None:
        stated = super()._id_of(role)
        default = DEFAULT_IDS.get(self._model, {}).get(role)
        return default if stated is None and default in range(len(self._tokens)) else stated

    def _word_piece(self) -> Tokenizer:
        """The converter marks the tokens that begin a word; WordPiece marks the others."""
        kinds = self._checkpoint.get(KEY + "token_type", list[int], [])
        control = {number for number, kind in enumerate(kinds) if kind == TokenType.CONTROL}
        ids = {
            token if number in control else _unmarked(token): number
            for token, number in self._ids.items()
        }
        tokenizer = Tokenizer(WordPiece(ids, unk_token=self.special_tokens()["unk_token"]))
        lower = self._checkpoint.get(KEY + "normalizer.lowercase", bool, True)
        strip = self._checkpoint.get(KEY + "normalizer.strip_accents", bool, lower)
        tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=strip, lowercase=lower)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        tokenizer.post_processor = self._framing(add_bos=True)
        return tokenizer

    def _unigram(self) -> Tokenizer:
        get = self._checkpoint.get
        pieces = list(zip(self._tokens, get(KEY + "scores", list[float]), strict=True))
        tokenizer = Tokenizer(Unigram(pieces, self._id_of("unknown")))
        if table := get(KEY + "precompiled_charsmap", list[int], []):
            tokenizer.normalizer = normalizers.Precompiled(bytes(byte & 0xFF for byte in table))
        scheme = "always" if get(KEY + "add_space_prefix", bool, False) else "never"
        steps: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.Metaspace(SPACE, scheme)]
        if scheme == "always":
            steps.insert(0, pre_tokenizers.WhitespaceSplit())
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.Metaspace(SPACE, scheme)
        tokenizer.post_processor = self._framing(add_bos=True)
        return tokenizer

    def _normalized_byte_level(self) -> Tokenizer:
        tokenizer = self._byte_level()
        modern = self._checkpoint.get(KEY + "pre", str, "") == "modern-bert"
        if self._checkpoint.get(KEY + "normalizer.nfc", bool, modern):
            tokenizer.normalizer = normalizers.NFC()
        return tokenizer

    def _framing(self, add_bos: bool, insist: bool = False) -> TemplateProcessing:
        """Every encoder was trained with both ends. RoBERTa's kin have two between a pair."""
        found = {"first": ("cls", "bos"), "last": ("seperator", "eos")}
        ends = {
            name: next((n for n in map(self._id_of, roles) if n is not None), None)
            for name, roles in found.items()
        }
        if ends["first"] is None or ends["last"] is None:
            raise ValueError("it names no tokens to begin and end a text")
        between = "last last" if self._tokens[ends["last"]] == "</s>" else "last"
        tokens = [
            {"id": name, "ids": [number], "tokens": [self._tokens[number or 0]]}
            for name, number in ends.items()
        ]
        return TemplateProcessing("first $A last", f"first $A {between} $B:1 last:1", tokens)


def _unmarked(token: str) -> str:
    if token.startswith(SPACE) and token != SPACE:
        return token[1:]
    return token if token.startswith("[") and token.endswith("]") else f"##{token}"
