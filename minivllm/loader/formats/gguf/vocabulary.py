"""Build a tokenizer that gives llama.cpp's ids from the vocabulary in a GGUF file."""

import re
from collections.abc import Callable

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from minivllm.errors import ModelError
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from minivllm.utils.logs import log

KEY = "tokenizer.ggml."
SPACE = "\u2581"  # SentencePiece's mark
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says
TEMPLATE_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# llama.cpp ends a reply at these too, since many files name only one of their end tokens.
END_NAMES = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("</s>", "<eos>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<|eot|>", "<|return|>", "<|call|>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    *("<turn|>", "<|tool_response>"),
)
# gpt-oss's replies are made of messages. llama.cpp shows these marks, and ends at none of them.
HARMONY_ENDS = {"<|return|>", "<|call|>"}
HARMONY_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        model = checkpoint.get(KEY + "model", str)
        if model not in self._builders():
            raise ModelError(f"{checkpoint.path} has the tokenizer {model!r}, which we do not read")
        self._model = model
        self._sentencepiece = model == "llama"
        self._tokens: list[str] = checkpoint.get(KEY + "tokens", list[str])
        # The converter pads the vocabulary to the embedding's size.
        self._ids = {t: i for i, t in enumerate(self._tokens) if t not in ("", f"[PAD{i}]")}

    def original_ids(self) -> dict[str, int]:
        """Return the ids as in the model's own tokenizer, whose space marks the converter drops."""
        if not self._sentencepiece:
            return self._ids
        return {token.replace(" ", SPACE): number for token, number in self._ids.items()}

    def end_tokens(self) -> list[int]:
        found = [*map(self._id_of, END_ROLES), *self._ends_by_name()]
        marks = self._harmony_marks()
        return list(dict.fromkeys(n for n in found if n is not None and n not in marks))

    def special_tokens(self) -> dict[str, str]:
        found = {f"{name}_token": self._id_of(role) for role, name in TEMPLATE_ROLES.items()}
        return {name: self._tokens[number] for name, number in found.items() if number is not None}

    def tokenizer(self) -> Tokenizer:
        try:
            tokenizer = self._builders()[self._model]()
            tokenizer.add_tokens(self._added_tokens())
            tokenizer.encode("a")  # some faults, such as a missing unknown token, show only in use
        except ModelError:
            raise
        except Exception as error:  # the library raises no narrower type
            path = self._checkpoint.path
            raise ModelError(f"the tokenizer of {path} is not usable: {error}") from None
        return tokenizer

    def _builders(self) -> dict[str, Callable[[], Tokenizer]]:
        return {"gpt2": self._byte_level, "llama": self._from_scores, "gemma4": self._gemma4}

    def _id_of(self, role: str) -> int | None:
        default = SENTENCEPIECE_IDS.get(role) if self._sentencepiece else None
        number: int | None = self._checkpoint.get(f"{KEY}{role}_token_id", int, default)
        return number if number in range(len(self._tokens)) else None

    def _ends_by_name(self) -> list[int]:
        plain = "</s>" if self._model == "gemma4" else ""  # there it is a tag of HTML
        return [self._ids[name] for name in END_NAMES if name in self._ids and name != plain]

    def _harmony_marks(self) -> set[int]:
        names = HARMONY_MARKS if self._ids.keys() >= HARMONY_ENDS else ()
        return {self._ids[name] for name in names if name in self._ids}

    def _merges(self) -> list[tuple[str, str]]:
        pairs = (merge.partition(" ") for merge in self._checkpoint.get(KEY + "merges", list[str]))
        return [(left, right) for left, _, right in pairs]

    def _byte_level(self) -> Tokenizer:
        name = self._checkpoint.get(KEY + "pre", str, "") or "default"
        if name not in PRE_TOKENIZERS:
            raise ModelError(f"{self._checkpoint.path} has the unknown pre-tokenizer {name!r}")
        if name == "default":
            log.warning("the file names no pre-tokenizer, so replies may be worse; convert it anew")
        rules = PRE_TOKENIZERS[name]
        tokenizer = Tokenizer(BPE(self._ids, self._merges(), ignore_merges=rules.whole_words))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.post_processor = self._framing(rules.add_bos)
        return tokenizer

    def _from_scores(self) -> Tokenizer:
        """SentencePiece joins the two neighbours that make the token with the best score."""
        ids = self._ids
        scores = self._checkpoint.get(KEY + "scores", list[float], [0] * len(self._tokens))
        merges = [
            (token[:cut], token[cut:])
            for token in sorted(ids, key=lambda token: (-scores[ids[token]], -len(token)))
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in ids and token[cut:] in ids
        ]
        tokenizer = self._with_space_marks(merges, space_prefix=True)
        tokenizer.post_processor = self._framing(add_bos=True)
        return tokenizer

    def _gemma4(self) -> Tokenizer:
        """The model needs its BOS, though some of the first files say not to add one."""
        tokenizer = self._with_space_marks(self._merges(), space_prefix=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        tokenizer.post_processor = self._framing(add_bos=True, insist=True)
        return tokenizer

    def _with_space_marks(self, merges: list[tuple[str, str]], space_prefix: bool) -> Tokenizer:
        unknown = self.special_tokens().get("unk_token")
        tokenizer = Tokenizer(BPE(self._ids, merges, unk_token=unknown, byte_fallback=True))
        encode: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
        decode = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._checkpoint.get(KEY + "add_space_prefix", bool, space_prefix):
            encode.insert(0, normalizers.Prepend(SPACE))
            decode.append(decoders.Strip(" ", 1, 0))
        tokenizer.normalizer = normalizers.Sequence(encode)
        tokenizer.decoder = decoders.Sequence(decode)
        return tokenizer

    def _framing(self, add_bos: bool, insist: bool = False) -> TemplateProcessing:
        """Return what puts a BOS before a text, or an EOS after it, as the file says."""
        wanted = {
            "bos": insist or self._checkpoint.get(KEY + "add_bos_token", bool, add_bos),
            "eos": self._checkpoint.get(KEY + "add_eos_token", bool, False),
        }
        ends = {
            role: {"id": role, "ids": [number], "tokens": [self._tokens[number]]}
            for role in wanted
            if wanted[role] and (number := self._id_of(role)) is not None
        }
        template = ["bos"] * ("bos" in ends) + ["$A"] + ["eos"] * ("eos" in ends)
        return TemplateProcessing(single=template, special_tokens=list(ends.values()))

    def _added_tokens(self) -> list[AddedToken]:
        """Return the tokens that are found in a text before it is cut into words."""
        kinds = self._checkpoint.get(KEY + "token_type", list[int], [])
        control = {i for i, k in enumerate(kinds) if k in (TokenType.CONTROL, TokenType.UNKNOWN)}
        marks = self._harmony_marks()
        control = control.union(self._ends_by_name()) - marks
        visible = marks | {i for i, kind in enumerate(kinds) if kind == TokenType.USER_DEFINED}
        # Phi-3's tokens swallow the spaces after them, and only the model's name shows it.
        phi3 = re.search("(?i)phi-?3", self._checkpoint.get("general.name", str, ""))
        rstrip = self._ids.keys() - {"<unk>", "<s>", "<|endoftext|>"} if phi3 else ()
        return [
            AddedToken(token, special=number in control, rstrip=token in rstrip, normalized=False)
            for token, number in self._ids.items()
            if number in control or number in visible
        ]
