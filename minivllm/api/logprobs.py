"""Logprobs in OpenAI's two forms."""

from minivllm.api import shapes
from minivllm.wire.messages import Logprob


def token_text(token_bytes: bytes) -> str:
    """Decode a token. Part of a character is written as bytes, so that such tokens differ."""
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def for_text(logprobs: list[Logprob]) -> shapes.TextLogprobs:
    return {
        "tokens": [token_text(each.token_bytes) for each in logprobs],
        "token_logprobs": [each.logprob for each in logprobs],
        "top_logprobs": list(map(_by_text, logprobs)),
        "text_offset": [each.offset for each in logprobs],
    }


def for_chat(logprobs: list[Logprob]) -> list[shapes.TokenLogprob]:
    return [
        {
            **_entry(each.token_bytes, each.logprob),
            "top_logprobs": [_entry(token_bytes, value) for _, token_bytes, value in each.top],
        }
        for each in logprobs
    ]


def _by_text(entry: Logprob) -> dict[str, float] | None:
    """Map the top tokens and the sampled one to logprobs. Of two alike, the likelier stays."""
    if entry.logprob is None:
        return None
    found: dict[str, float] = {}
    for _, token_bytes, value in (*entry.top, (entry.token_id, entry.token_bytes, entry.logprob)):
        found.setdefault(token_text(token_bytes), value)
    return found


def _entry(token_bytes: bytes, logprob: float | None) -> shapes.Candidate:
    return {"token": token_text(token_bytes), "logprob": logprob, "bytes": list(token_bytes)}
