"""The bytes that each token stands for. A token may be only part of a character.

llguidance's `decode_bytes` would drop the byte 0xFF, and cannot load WordPiece or Metaspace.
"""

import re

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_HIDDEN)}


class TokenBytes:
    def __init__(self, tokenizer_file: str) -> None:
        self._tokenizer = Tokenizer.from_file(tokenizer_file)
        self._anchor = self._tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self._tokenizer.decode(self._anchor))
        self._within: dict[int, bytes] = {}
        self._text: dict[int, str] = {}

    def within(self, token: int) -> bytes:
        """Return the token's bytes when it follows other text. A special token has none."""
        if token not in self._within:
            text = self._tokenizer.decode([*self._anchor, token])[self._anchor_length :]
            self._within[token] = self._bytes(token, text)
        return self._within[token]

    def text(self, token: int) -> str:
        """Return `within` as text, or "" if the token holds part of a character."""
        if token not in self._text:
            text = self.within(token).decode(errors="replace")
            self._text[token] = "" if "\ufffd" in text else text
        return self._text[token]

    def display(self, token: int) -> bytes:
        """Return `within`, or a special token's name."""
        return self.within(token) or (self._tokenizer.id_to_token(token) or "").encode()

    def at_start(self, token: int) -> bytes:
        """Return the token's bytes when it begins a text, where SentencePiece drops a space."""
        return self._bytes(token, self._tokenizer.decode([token]))

    def _bytes(self, token: int, text: str) -> bytes:
        if "\ufffd" in text:
            name = self._tokenizer.id_to_token(token) or ""
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
        return text.encode()
