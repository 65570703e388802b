"""The places that a model's files come from: a local folder, the hub, or a URL."""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

from minivllm.errors import ModelError
from minivllm.loader.sources.hub import HubSource
from minivllm.loader.sources.url import UrlSource

_HUB_URL = re.compile(
    r"https?://(?:huggingface\.co|hf\.co)/([^?#]+?)(?:/(?:tree|resolve)/([^?#]+?))?/*",
    re.IGNORECASE,
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OLLAMA_NAME = re.compile(r"[\w.-]+:[\w.-]+")
OLLAMA_HINT = ". For one of Ollama's, name the file after FROM in `ollama show --modelfile`"


class Source(Protocol):
    caveat: str  # added to an error about the files
    origin: str  # with `commit`, what `open_source` needs to find the same files again
    commit: str | None

    def fetch(self, name: str) -> Path | None:
        """Return the file on local disk, or None if the model has no such file."""

    def names(self) -> Collection[str]:
        """Return the names of the files, as far as they can be listed."""

    def cached(self, name: str) -> Path | None:
        """Return the file if it is on local disk already. It is not checked."""

    def peek(self, name: str, count: int) -> bytes:
        """Return the first bytes of a file that `fetch` would have to download, if they come."""

    def size(self, name: str) -> int | None:
        """Return a file's length, if that can be known without a download."""

    def address(self, name: str) -> str:
        """Return the `model` setting that names this one file."""

    def keep(self) -> None:
        """Note that all the model's files have come, so that a start offline takes these."""


class FolderSource:
    caveat = ""
    commit: str | None = None

    def __init__(self, folder: Path) -> None:
        self.origin = str(folder.absolute())

    def fetch(self, name: str) -> Path | None:
        path = Path(self.origin, name)
        return path if path.is_file() else None

    def names(self) -> Collection[str]:
        with contextlib.suppress(PermissionError):  # its files may still be readable
            return os.listdir(self.origin)
        return ()

    def cached(self, name: str) -> Path | None:
        return self.fetch(name)

    def peek(self, name: str, count: int) -> bytes:
        return b""

    def size(self, name: str) -> int | None:
        path = self.fetch(name)
        return path.stat().st_size if path else None

    def address(self, name: str) -> str:
        return str(Path(self.origin, name))

    def keep(self) -> None:
        pass


def open_source(model: str, revision: str | None, state_dir: Path) -> Source:
    if page := _HUB_URL.fullmatch(model):
        return HubSource(page[1], revision or (page[2] and unquote(page[2])), state_dir)
    is_url = model.lower().startswith(("http://", "https://"))
    folder = Path(model).expanduser()
    if not is_url and not folder.is_dir():
        if folder.exists() or not _HUB_NAME.fullmatch(name := model.rstrip("/")):
            hint = OLLAMA_HINT if _OLLAMA_NAME.fullmatch(model) else ""
            raise ModelError(
                f"the model {model} is not a folder, a hub name or an HTTP(S) URL{hint}"
            )
        return HubSource(name, revision, state_dir)
    if revision:
        raise ModelError("revision applies only to a model on the hub, not to a folder or a URL")
    return UrlSource(model, state_dir) if is_url else FolderSource(folder)
