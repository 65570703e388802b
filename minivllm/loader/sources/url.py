"""Files from a model folder on any web server. They are kept, and never fetched twice."""

import contextlib
import hashlib
import re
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
from minivllm.utils.logs import log
from minivllm.utils.state import ORIGIN
from minivllm.utils.tls import client_context

TIMEOUT = 30  # seconds of silence
ABSENT = (403, 404, 410)  # object stores answer 403 for a missing file
HTML = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|meta|script|!--)[\s>]")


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
            if not self.cached(name):
                path.unlink(missing_ok=True)  # a web page, as earlier releases kept
                self._look_for(name, path)
        return path if path.exists() else None

    def names(self) -> Collection[str]:
        return ()

    def cached(self, name: str) -> Path | None:
        path = self._folder / name
        return path if path.is_file() and not _holds_page(path) else None

    def peek(self, name: str, count: int) -> bytes:
        absent = _absence_mark(self._folder / name).exists()
        start = b"" if absent else first_bytes(_client(), self.address(name), {}, count)
        return b"" if _is_page(start) else start

    def size(self, name: str) -> int | None:
        with contextlib.suppress(OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL):
            reply = _client().head(self.address(name), timeout=PEEK_TIMEOUT).raise_for_status()
            return int(reply.headers.get("content-length", ""))
        return None

    def address(self, name: str) -> str:
        return f"{self.origin}/{quote(name)}"

    def keep(self) -> None:
        with contextlib.suppress(OSError):  # only `minivllm list` reads it
            (self._folder / ORIGIN).write_text(self.origin)

    def _look_for(self, name: str, path: Path) -> None:
        url = self.address(name)
        required = name == "config.json" or name.lower().endswith(".gguf")
        if (absent := _absence_mark(path)).exists():
            # The file may have been added since, but a cached model must start offline.
            with contextlib.suppress(TransientError, ModelError):
                _download(url, path, required, timeout=2)
        elif not with_retries(url, lambda: _download(url, path, required)):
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


def _is_page(start: bytes) -> bool:
    """Tell a web page by its first bytes, since servers give odd types to a model's files."""
    return bool(HTML.match(start))


def _holds_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _is_page(file.read(1024))


def _download(url: str, path: Path, required: bool, timeout: float = TIMEOUT) -> bool:
    """Return False if the server has no such file. A cut transfer goes on from where it was."""
    partial = PartialFile(path)
    while True:
        before = partial.resumable_bytes()
        try:
            found = _transfer(url, partial, timeout)
            break
        except TransientError:
            if not 0 < before < partial.resumable_bytes():  # a resume that gains uses up no retry
                raise
    if found and _holds_page(partial.path):  # a login, or a site's answer to every address
        partial.discard()
        if required:
            raise ModelError(f"{url} is a web page, not the file; give the raw files' address")
        log.info("this address has a web page, so the file is taken to be absent", url=url)
        return False
    if found:
        partial.path.replace(path)
    partial.discard()
    return found


def _transfer(url: str, partial: "PartialFile", timeout: float) -> bool:
    try:
        with _client().stream("GET", url, headers=partial.headers(), timeout=timeout) as reply:
            status = reply.status_code
            if reply.is_server_error or status in (408, 429):
                raise TransientError(f"HTTP {status}", reply.headers)
            if status in ABSENT:
                return False
            if status in (206, 416) and not partial.continues_in(reply):
                partial.discard()
                raise TransientError("the server did not go on from where it was cut")
            if not reply.is_success:
                raise ModelError(f"cannot download {url}: HTTP {status}")
            partial.save(reply)
    except (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise TransientError(error) from None
    return True


class PartialFile:
    """What has come of a file, with the version that the server gave for it."""

    def __init__(self, whole: Path) -> None:
        self.path = whole.with_name(f".{whole.name}.partial")
        self._name = whole.name
        self._version = whole.with_name(f".{whole.name}.version")

    def resumable_bytes(self) -> int:
        return self.path.stat().st_size if self.path.exists() and self._version.exists() else 0

    def headers(self) -> dict[str, str]:
        """Ask for the rest, or for all if the file has changed."""
        if not (start := self.resumable_bytes()):
            return {}
        return {"Range": f"bytes={start}-", "If-Range": self._version.read_text()}

    def continues_in(self, reply: httpx2.Response) -> bool:
        start = self.resumable_bytes()
        same = start and _version_of(reply) in ("", self._version.read_text())
        return bool(same) and reply.headers.get("content-range", "").startswith(f"bytes {start}-")

    def save(self, reply: httpx2.Response) -> None:
        size = reply.headers.get("content-length", "")
        if reply.status_code == 206:
            size = reply.headers["content-range"].rpartition("/")[2]
        else:
            self.discard()
            if version := _version_of(reply):
                self._version.write_text(version)
        total = int(size) if size.isdecimal() else None
        with (
            self.path.open("ab") as file,
            Progress(total=total, desc=self._name, initial=file.tell()) as progress,
        ):
            try:
                for chunk in reply.iter_raw():
                    progress.update(file.write(chunk))
            except httpx2.RemoteProtocolError:
                if total is None:
                    raise
            if total not in (None, file.tell()):
                raise TransientError(f"it ended after {file.tell()} of {total} bytes")

    def discard(self) -> None:
        self._version.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)


def _version_of(reply: httpx2.Response) -> str:
    """Return what `If-Range` can name, which a weak ETag is not."""
    etag: str = reply.headers.get("etag", "")
    return etag if etag.startswith('"') else reply.headers.get("last-modified", "")
