"""Put a `CacheMiss` into words."""

from minivllm.wire.messages import CacheMiss


def describe_miss(miss: CacheMiss) -> str:
    """Users' text is quoted, which escapes it."""
    counts = f"{miss.cached_tokens} of {miss.prompt_tokens} tokens cached"
    if not (miss.text and miss.earlier_text):
        return f"{counts}, though it shares {miss.position} with {miss.earlier_id}"
    change = f"after {miss.before!r} came {miss.text!r}, not {miss.earlier_text!r}"
    return f"{counts}; left {miss.earlier_id} at token {miss.position}: {change}"
