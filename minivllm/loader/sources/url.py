"""Files from a model folder on any web server. They are kept, and never fetched twice."""

import hashlib
import http.client
import shutil
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import quote, urlsplit

from filelock import FileLock

from minivllm.errors import ModelError
from minivllm.loader.sources.transfer import Progress, TransientError, with_retries

TIMEOUT = 30  # seconds of silence
ABSENT = (403, 404, 410)  # object stores answer 403 for a missing file


class UrlSource:
    caveat = ""
    commit: str | None = None

    def __init__(self, url: str, state_dir: Path) -> None:
        parts = urlsplit(url)
        if parts.query or parts.fragment or "@" in parts.netloc:
            raise ModelError("a model URL must name a folder, with no user name, query or fragment")
        self.origin = self._url = url.rstrip("/")
        self._folder = state_dir / "downloads" / hashlib.sha256(self._url.encode()).hexdigest()[:16]

    def fetch(self, name: str) -> Path | None:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / ".lock"):
            if not path.exists():
                self._look_for(name, path)
        return path if path.exists() else None

    def _look_for(self, name: str, path: Path) -> None:
        url, absent = f"{self._url}/{quote(name)}", path.with_name(f".{path.name}.absent")
        if not absent.exists():
            with_retries(url, lambda: _download(url, path))
            if not path.exists():
                absent.touch()
            return
        try:  # it may have been added since; but a model that is cached must start offline
            _download(url, path, timeout=2)
        except (TransientError, ModelError):
            return


def _download(url: str, path: Path, timeout: float = TIMEOUT) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with urllib.request.urlopen(url, timeout=timeout) as reply, partial.open("wb") as file:
            size = reply.length
            with Progress.wrapattr(reply, "read", total=size, desc=path.name) as counted:
                shutil.copyfileobj(counted, file, 1 << 20)
            if size is not None and file.tell() != size:
                raise TransientError(f"it ended after {file.tell()} of {size} bytes")
        partial.replace(path)
    except urllib.error.HTTPError as error:
        if error.code >= 500 or error.code in (408, 429):
            raise TransientError(f"HTTP {error.code}") from None
        if error.code not in ABSENT:
            raise ModelError(f"cannot download {url}: HTTP {error.code}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise TransientError(str(getattr(error, "reason", error))) from None
    finally:
        partial.unlink(missing_ok=True)
