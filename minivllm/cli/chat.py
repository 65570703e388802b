"""`minivllm chat`: talk to a running server from the terminal."""

import contextlib
import http.client
import importlib
import json
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from minivllm.api.checks import Json
from minivllm.cli.sampling import take_sampling
from minivllm.cli.terminal import show
from minivllm.errors import MinivllmError, RequestError, SettingsError
from minivllm.frontend.listener import url
from minivllm.logs import printable
from minivllm.settings import Settings, load_settings

HELP = "/clear forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."


class Client:
    def __init__(self, base: str, key: str | None) -> None:
        self._base, self._headers = base, {"Authorization": f"Bearer {key}"} if key else {}
        try:
            self._parts = parts = urlsplit(base)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise SettingsError(f"--url must be like http://127.0.0.1:3000, not {base!r}") from None

    def check(self) -> None:
        with self._open("/v1/models", None):
            pass

    def events(self, body: Json) -> Iterator[Json]:
        with self._open("/chat", body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: "):
                    yield (event := _unless_error(json.loads(line[6:])))
                    if event["finish_reason"]:
                        return
            raise ConnectionError("the reply was cut off")

    @contextlib.contextmanager
    def _open(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        parts = self._parts
        kind = (
            http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        )
        target = parts.path.rstrip("/").removesuffix("/v1") + path
        try:
            with contextlib.closing(kind(parts.netloc)) as connection:
                connection.request(
                    "POST" if body else "GET",
                    target,
                    json.dumps(body) if body else None,
                    self._headers,
                )
                with connection.getresponse() as response:
                    if response.status != 200:
                        _unless_error(json.load(response))
                    yield response
        except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or error
            raise MinivllmError(
                f"no good answer from {self._base} ({cause}); is `minivllm serve` running?"
            ) from None


def _unless_error(content: Json) -> Json:
    if "error" in content:
        raise RequestError(content["error"]["message"])
    return content


def run(options: dict[str, Any]) -> int:
    base, system, fields = options.pop("url"), options.pop("system"), take_sampling(options)
    settings = load_settings(Settings, options)
    client = Client(base or url(settings.host, settings.port), settings.api_key)
    client.check()
    opening = [{"role": "system", "content": system}] if system else []
    history, failed = list(opening), False
    for line in _lines():
        if line == "/clear":
            history = list(opening)
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            reply = _answer(client, fields | {"messages": asked, "truncation": "auto"})
            history = [*asked, {"role": "assistant", "content": reply}]
        except MinivllmError as error:
            print(f"minivllm: {printable(str(error))}", file=sys.stderr)
            failed = True
    return int(failed and not sys.stdin.isatty())


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
        print(HELP, file=sys.stderr)
    with contextlib.suppress(EOFError):
        while (line := input("> " * interactive).lstrip("\ufeff").strip()) not in (
            "/exit",
            "/quit",
        ):
            if line:
                yield line


def _answer(client: Client, body: Json) -> str:
    text, event = "", Json()
    with contextlib.suppress(KeyboardInterrupt):
        for event in client.events(body):
            text += event["token"]
            show(event["token"])
    print()
    if dropped := event.get("dropped_messages"):
        print(f"(the {dropped} oldest messages no longer fit the context)", file=sys.stderr)
    return text
