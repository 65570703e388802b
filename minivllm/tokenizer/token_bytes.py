"""The bytes that each token stands for. A token may be only part of a character."""

import re

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}


_BYTE_OF = _byte_alphabet()


class TokenBytes:
    def __init__(self, tokenizer_file: str) -> None:
        self._tokenizer = Tokenizer.from_file(tokenizer_file)
        self._anchor = self._tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self._tokenizer.decode(self._anchor))
        self._known: dict[int, bytes] = {}
        self._whole: dict[int, str] = {}

    def within(self, token: int) -> bytes:
        """As it reads after other text. Special tokens are empty."""
        if token not in self._known:
            text = self._tokenizer.decode([*self._anchor, token])[self._anchor_length :]
            self._known[token] = self._bytes(token, text)
        return self._known[token]

    def whole(self, token: int) -> str:
        """The same as text, or nothing if it has part of a character."""
        if token not in self._whole:
            text = self.within(token).decode(errors="replace")
            self._whole[token] = "" if "\ufffd" in text else text
        return self._whole[token]

    def shown(self, token: int) -> bytes:
        """The same, but a special token has its name."""
        return self.within(token) or (self._tokenizer.id_to_token(token) or "").encode()

    def at_start(self, token: int) -> bytes:
        """As it reads first in a text, where SentencePiece drops a leading space."""
        return self._bytes(token, self._tokenizer.decode([token]))

    def _bytes(self, token: int, text: str) -> bytes:
        if "\ufffd" in text:
            name = self._tokenizer.id_to_token(token) or ""
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
        return text.encode()
