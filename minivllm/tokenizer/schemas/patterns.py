"""JavaScript's regular expressions, in the syntax of llguidance, which has no lookaheads."""

import re
from typing import NamedTuple

Tokens = tuple[str, ...]

MAX_LENGTH = 10_000
ANY = r"[\s\S]"
DOT = r"[^\n\r\u2028\u2029]"
SPACES = r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
ESCAPE = (
    r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[pPux]\{[^{}]*\}|u\w{4}|x\w\w|[cpP][a-zA-Z]|\d+|.)"
)
TOKEN = re.compile(
    rf"{ESCAPE}|\[(?:\\.|[^]\\])*\]|\(\?(?:<?[=!]|P?<\w+>|[a-z-]*[:)])|\{{\d+(?:,\d*)?\}}|.", re.S
)
IN_CLASS = re.compile(rf"{ESCAPE}|(?<=-)-|[\[&~]", re.S)
ESCAPES = {r"\s": f"[{SPACES}]", r"\S": f"[^{SPACES}]", r"\0": r"\x00", r"\<": "<", r"\>": ">"}
SPELLINGS = {".": DOT, "[^]": ANY, r"[\s\S]": ANY, r"[\S\s]": ANY, "[]": f"[^{ANY}]"}
SPELLINGS |= {"{": r"\{", "}": r"\}", "]": r"\]", r"\A": "^", r"\Z": "$", r"\z": "$"}
LITERAL = re.compile(r"[ -~]|\\[^\w\s]")  # one character, and no line's end
ONE_CHARACTER = re.compile(r"\[.+|\\[^bBk1-9].*|[^$^|()*+?{\\]", re.S)


class Pattern(NamedTuple):
    """A string must have a match for `tokens`, or with `positive` false must have none."""

    tokens: Tokens
    positive: bool = True

    def negated(self) -> "Pattern":
        return Pattern(self.tokens, not self.positive)

    def regex(self) -> str | None:
        """Return None for a negation that we cannot spell."""
        return "".join(self.tokens) if self.positive else _complement(self.tokens)


def read_pattern(source: str) -> list[Pattern]:
    """Return patterns that must all hold: one for each leading lookahead, and one for the rest."""
    tokens = tuple(map(_translate, TOKEN.findall(source)))
    if tokens[:1] != ("^",) or len(_alternatives(tokens)) > 1:
        return [Pattern(tokens)]
    patterns = []
    rest = tokens[1:]
    while rest[:1] in (("(?=",), ("(?!",)) and (end := _group_end(rest)):
        if rest[0] == "(?=":
            patterns.append(Pattern(("^", "(?:", *rest[1:end], ")")))
        else:
            patterns += [Pattern(_anchored(each), False) for each in _alternatives(rest[1:end])]
        rest = rest[end + 1 :]
    return [Pattern(_anchored(rest)), *patterns]


def exactly(text: str) -> Pattern:
    return Pattern(("^", *(c if c.isalnum() else f"\\U{ord(c):08x}" for c in text), "$"))


def _translate(token: str) -> str:
    if token in SPELLINGS:
        return SPELLINGS[token]
    if token.startswith("[") and len(token) > 1:
        return "[" + IN_CLASS.sub(lambda found: _in_class(found[0]), token[1:])
    return _escape(token) if token.startswith("\\") else token


def _in_class(token: str) -> str:
    """Rust gives `[`, `&&`, `~~` and `--` a meaning inside a class."""
    if token == r"\b":
        return r"\x08"
    return _escape(token) if len(token) > 1 else f"\\{token}"


def _escape(token: str) -> str:
    if re.fullmatch(r"(\\u[0-9a-fA-F]{4}){2}", token):  # a surrogate pair
        pair = bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be")
        return f"\\U{ord(pair):08x}"
    if token.startswith(r"\c") and len(token) == 3:
        return f"\\x{ord(token[2]) % 32:02x}"
    return ESCAPES.get(token, token)


def _depths(tokens: Tokens) -> list[int]:
    """How many groups are open after each token."""
    depths = [0]
    for token in tokens:
        opens = token.startswith("(") and not token.endswith(")")  # "(?i)" is no group
        depths.append(depths[-1] + opens - (token == ")"))
    return depths[1:]


def _group_end(tokens: Tokens) -> int | None:
    return next((i for i, depth in enumerate(_depths(tokens)) if depth == 0), None)


def _alternatives(tokens: Tokens) -> list[Tokens]:
    bars = [i for i, depth in enumerate(_depths(tokens)) if depth == 0 and tokens[i] == "|"]
    return [tokens[a + 1 : b] for a, b in zip([-1, *bars], [*bars, len(tokens)], strict=True)]


def _anchored(tokens: Tokens) -> Tokens:
    return tokens if tokens[:1] == ("^",) else ("^", *tokens)


def _complement(tokens: Tokens) -> str | None:
    match tokens:
        case ("^", each, "*", "$") if _are_characters(each):
            return f"[^{each}]"
        case ("^", each, "+", "$") if _are_characters(each):
            return f"^$|[^{each}]"
        case ("^", skipped, "*", *rest) if skipped in (DOT, ANY):
            return _nowhere(rest, skipped)
        case ("^", *rest, "$") if _are_characters(*rest):
            return _not_starting(rest, [ANY])
        case ("^", *rest) if rest and _are_characters(*rest):
            return _not_starting(rest[:-1], ["$", f"[^{rest[-1]}]"])
    return _nowhere(list(tokens), ANY)


def _not_starting(characters: list[str], endings: list[str]) -> str:
    """Match text that leaves these characters early, or has them all and then an ending."""
    opened = "".join(f"(?:$|[^{each}]|{each}" for each in characters)
    return f"^{opened}(?:{'|'.join(endings)}){')' * len(characters)}"


def _nowhere(tokens: list[str], skipped: str) -> str | None:
    """Match text that does not have `tokens` after any run of `skipped` at its start."""
    if not _are_characters(first := "".join(tokens[:1])):
        return None
    other = f"[{skipped}&&[^{first}]]"
    end = "$" if skipped == ANY else f"(?:$|[^{skipped}{first}])"
    if tokens == [first]:
        return f"^{other}*{end}"
    if tokens == [first, first] and LITERAL.fullmatch(first):
        return f"^(?:{first}?{other})*{first}?{end}"
    if tokens == [first, "$"]:
        return f"^$|[^{first}]$" + ("" if skipped == ANY else f"|[^{skipped}]{ANY}")
    return None


def _are_characters(*tokens: str) -> bool:
    return all(map(ONE_CHARACTER.fullmatch, tokens))
