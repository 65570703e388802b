"""`minivllm admin`: change a running server, and print its answer."""

import asyncio
import contextlib
import json
from pathlib import Path
from typing import Any

from minivllm.api.admin import ADMIN_ROUTES
from minivllm.errors import SettingsError
from minivllm.settings import Settings, load_settings, read_keys
from minivllm.settings.values import usual_name
from minivllm.utils.http_client import Client
from minivllm.wire.folder import RunFolder

SETTINGS = ("config", "host", "port", "admin_key", "tls_cert")


def run(options: dict[str, Any]) -> int:
    action = options.pop("action")
    base = options.pop("url", None)
    settings = load_settings(Settings, {name: options.pop(name, None) for name in SETTINGS})
    key = settings.admin_key or (None if base else RunFolder(settings.port).admin_key())
    client = Client(base or settings.url, key, own_cert=None if base else settings.tls_cert)
    if action == "status":
        call = client.call("GET", "/admin/stats")
    elif action == "keys" and not options["file"]:
        call = client.call("GET", "/admin/keys")
    elif action == "keys":
        call = client.call("PUT", "/admin/keys", {"keys": read_keys(Path(options["file"]))})
    else:
        body = dict(map(_parse_change, options["changes"])) if action == "config" else options
        if action == "model" and not base and Path(body["model"]).exists():
            body["model"] = str(Path(body["model"]).absolute())  # the server is in another folder
        if action == "load-adapter" and not base:
            body["path"] = str(Path(body["path"]).absolute())
        call = client.call(ADMIN_ROUTES[action].method, ADMIN_ROUTES[action].path, body)
    print(json.dumps(asyncio.run(call), indent=2))
    return 0


def _parse_change(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise SettingsError(f"{text!r} must be like queue_high=200")
    name = usual_name(name.strip())
    if value.strip().lower() in ("", "null", "none"):
        return name, None
    with contextlib.suppress(ValueError):
        return name, int(value) if value.strip(" -").isdecimal() else float(value)
    return name, value.strip()
