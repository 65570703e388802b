"""Who a request's caller is, what its key allows, and what it has used."""

import hashlib
import hmac
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minivllm.api.bodies import PRIORITIES
from minivllm.errors import RequestError
from minivllm.settings import KeySettings
from minivllm.wire.messages import LOW, Message, Request

_NO_LIMITS = KeySettings.model_validate({"key": "-"})


@dataclass(eq=False)
class Caller:
    """The holders of one key. Those of `api_key`, or of none, have no name."""

    name: str = ""
    limits: KeySettings = _NO_LIMITS
    open_requests: int = 0
    requests: int = 0
    refusals: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    _debt: float = 0  # tokens used, less those that time has paid for
    _counted: int = 0  # the tokens that `_debt` covers
    _counted_at: float = 0

    def begin(self, request: Message) -> None:
        """Count a request, and mark it as this caller's."""
        self.requests += 1
        self.open_requests += 1
        if isinstance(request, Request):
            request.caller = self.name
            if self.limits.priority and request.priority != LOW:
                request.priority = PRIORITIES[self.limits.priority]

    def end(self, now: float) -> None:
        self.open_requests -= 1
        self._settle(now)

    def refusal(self, now: float) -> RequestError | None:
        """Return why the key may not begin another request now, if so."""
        most, rate = self.limits.max_requests, self.limits.tokens_per_minute
        self._settle(now)
        if most and self.open_requests >= most:
            return self._too_many(f"its max_requests of {most} open", 1)
        if rate and self._debt >= rate:
            wait = math.floor(60 * (self._debt - rate) / rate) + 1
            return self._too_many(f"used its tokens_per_minute of {rate}", wait)
        return None

    def _settle(self, now: float) -> None:
        """Pay off the tokens that were counted before, and count those used since."""
        used, rate = self.prompt_tokens + self.generation_tokens, self.limits.tokens_per_minute
        paid = (now - self._counted_at) * rate / 60 if rate else math.inf
        self._debt = max(0, self._debt - paid) + (used - self._counted if rate else 0)
        self._counted, self._counted_at = used, now

    def describe(self) -> dict[str, Any]:
        names = ("open_requests", "requests", "refusals", "prompt_tokens", "generation_tokens")
        return self.limits.model_dump(exclude={"key"}) | {
            name: getattr(self, name) for name in names
        }

    def _too_many(self, what: str, wait: int) -> RequestError:
        self.refusals += 1
        error = RequestError(f"the key {self.name} has {what}", "rate_limit_exceeded", status=429)
        error.retry_after = wait
        return error


class Keys:
    def __init__(self, api_keys: Sequence[str] | None, named: Mapping[str, KeySettings]) -> None:
        self.unnamed = Caller()
        self.named: dict[str, Caller] = {}
        self.required = bool(api_keys)
        self._api_keys = api_keys or ()
        self.replace(named)

    def replace(self, named: Mapping[str, KeySettings]) -> None:
        """A name that stays keeps its usage. A server that has had keys never opens again."""
        self.named = {name: self.named.get(name) or Caller(name) for name in named}
        self._by_digest = dict.fromkeys(map(_digest, self._api_keys), self.unnamed)
        for name, limits in named.items():
            self.named[name].limits = limits
            self._by_digest[_digest(limits.key)] = self.named[name]
        self.required |= bool(named)

    def describe(self) -> dict[str, Any]:
        return {"keys": {name: caller.describe() for name, caller in self.named.items()}}

    def identify(self, headers: Mapping[str, str]) -> Caller:
        if not self.required:
            return self.unnamed
        for digest in _presented(headers):
            if caller := self._by_digest.get(digest):
                return caller
        raise _wrong_key(headers, "API")


def check_admin_key(headers: Mapping[str, str], key: str) -> None:
    if not any(hmac.compare_digest(each, _digest(key)) for each in _presented(headers)):
        raise _wrong_key(headers, "admin")


def _presented(headers: Mapping[str, str]) -> list[bytes]:
    scheme, _, bearer = headers.get("authorization", "").strip().partition(" ")
    given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [_digest(each.strip()) for each in given]


def _wrong_key(headers: Mapping[str, str], kind: str) -> RequestError:
    sent = headers.get("authorization") or headers.get("x-api-key")
    cause = f"the {kind} key is wrong" if sent else f"an {kind} key is required"
    return RequestError(f"{cause}; send Authorization: Bearer <key>", "invalid_api_key", status=401)


def _digest(text: str) -> bytes:
    """Only digests are compared, so that the time taken reveals nothing of a key."""
    return hashlib.sha256(text.encode()).digest()
