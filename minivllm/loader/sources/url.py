"""Files from a model folder on any web server. They are kept, and never fetched twice."""

import contextlib
import hashlib
from collections.abc import Collection
from pathlib import Path
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
from filelock import FileLock

from minivllm.errors import ModelError
from minivllm.loader.sources.transfer import (
    PEEK_TIMEOUT,
    Progress,
    TransientError,
    first_bytes,
    with_retries,
)
from minivllm.utils.tls import client_context

TIMEOUT = 30  # seconds of silence
ABSENT = (403, 404, 410)  # object stores answer 403 for a missing file


class UrlSource:
    caveat = ""
    commit: str | None = None

    def __init__(self, url: str, state_dir: Path) -> None:
        parts = urlsplit(url)
        if parts.query or parts.fragment or "@" in parts.netloc:
            raise ModelError("a model URL can have no user name, query or fragment")
        self.origin = url.rstrip("/")
        digest = hashlib.sha256(self.origin.encode()).hexdigest()
        self._folder = state_dir / "downloads" / digest[:16]

    def fetch(self, name: str) -> Path | None:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / ".lock"):
            if not path.exists():
                self._look_for(name, path)
        return path if path.exists() else None

    def names(self) -> Collection[str]:
        return ()

    def cached(self, name: str) -> Path | None:
        path = self._folder / name
        return path if path.is_file() else None

    def peek(self, name: str, count: int) -> bytes:
        absent = _absence_mark(self._folder / name).exists()
        return b"" if absent else first_bytes(_client(), self.address(name), {}, count)

    def size(self, name: str) -> int | None:
        with contextlib.suppress(OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL):
            reply = _client().head(self.address(name), timeout=PEEK_TIMEOUT).raise_for_status()
            return int(reply.headers.get("content-length", ""))
        return None

    def address(self, name: str) -> str:
        return f"{self.origin}/{quote(name)}"

    def _look_for(self, name: str, path: Path) -> None:
        url = self.address(name)
        if (absent := _absence_mark(path)).exists():
            # The file may have been added since, but a cached model must start offline.
            with contextlib.suppress(TransientError, ModelError):
                _download(url, path, timeout=2)
        elif not with_retries(url, lambda: _download(url, path)):
            absent.touch()


class _Transport(httpx2.BaseTransport):
    """Obeys http_proxy, https_proxy and no_proxy. httpx's default would obey all_proxy too."""

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        proxy = None if proxy_bypass(url.netloc.decode()) else getproxies().get(url.scheme)
        proxy = proxy and (proxy if "://" in proxy else f"http://{proxy}")
        return httpx2.HTTPTransport(client_context(), proxy=proxy).handle_request(request)


def _absence_mark(path: Path) -> Path:
    return path.with_name(f".{path.name}.absent")


def _client() -> httpx2.Client:
    headers = {"Accept-Encoding": "identity", "Connection": "close"}
    return httpx2.Client(transport=_Transport(), headers=headers, follow_redirects=True)


def _download(url: str, path: Path, timeout: float = TIMEOUT) -> bool:
    """Return False if the server has no such file."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with _client().stream("GET", url, timeout=timeout) as reply:
            if reply.is_server_error or reply.status_code in (408, 429):
                raise TransientError(f"HTTP {reply.status_code}")
            if reply.status_code in ABSENT:
                return False
            if not reply.is_success:
                raise ModelError(f"cannot download {url}: HTTP {reply.status_code}")
            _save(reply, partial, path.name)
        partial.replace(path)
    except (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise TransientError(str(error)) from None
    finally:
        partial.unlink(missing_ok=True)
    return True


def _save(reply: httpx2.Response, path: Path, name: str) -> None:
    size = int(reply.headers.get("content-length", 0)) or None
    with path.open("wb") as file, Progress(total=size, desc=name) as progress:
        try:
            for chunk in reply.iter_raw():
                progress.update(file.write(chunk))
        except httpx2.RemoteProtocolError as error:
            cause = f"it ended after {file.tell()} of {size} bytes" if size else error
            raise TransientError(cause) from None
