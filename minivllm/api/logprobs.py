"""Logprobs in OpenAI's two forms, which other dialects borrow."""

from minivllm.api import shapes
from minivllm.api.results import token_text
from minivllm.wire.messages import Logprob


def text_logprobs(logprobs: list[Logprob]) -> shapes.TextLogprobs:
    return {
        "tokens": [token_text(each.token_bytes) for each in logprobs],
        "token_logprobs": [each.logprob for each in logprobs],
        "top_logprobs": list(map(_by_text, logprobs)),
        "text_offset": [each.offset for each in logprobs],
    }


def chat_logprobs(logprobs: list[Logprob]) -> list[shapes.TokenLogprob]:
    return [
        {
            **_candidate(each.token_bytes, each.logprob),
            "top_logprobs": [_candidate(token_bytes, value) for _, token_bytes, value in each.top],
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


def _candidate(token_bytes: bytes, logprob: float | None) -> shapes.Candidate:
    return {"token": token_text(token_bytes), "logprob": logprob, "bytes": list(token_bytes)}
