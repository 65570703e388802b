"""Check a request's key, and say who its caller is."""

import hashlib
import hmac
from collections.abc import Mapping

from minivllm.errors import RequestError


def check_key(headers: Mapping[str, str], key: str | None, kind: str = "API") -> str:
    """Return the caller's name. Where there is no key, all callers are one."""
    if key is None:
        return "anyone"
    authorization = headers.get("authorization", "")
    scheme, _, bearer = authorization.strip().partition(" ")
    given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if any(hmac.compare_digest(_digest(each.strip()), _digest(key)) for each in given):
        return kind
    cause = (
        f"the {kind} key is wrong" if authorization or given[1] else f"an {kind} key is required"
    )
    message = f"{cause}; send Authorization: Bearer <key>"
    raise RequestError(message, "invalid_api_key", status=401)


def _digest(text: str) -> bytes:
    """Digests are compared, so that the time does not reveal the key's length either."""
    return hashlib.sha256(text.encode()).digest()
