"""Files from the Hugging Face hub, through its shared cache, checked against the hub's hashes."""

import contextlib
import hashlib
import os
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from minivllm.errors import ModelError
from minivllm.loader.sources.transfer import Progress, TransientError, first_bytes, with_retries
from minivllm.utils.logs import log

LIST_TIMEOUT = 10  # seconds


class HubSource:
    caveat = ""
    commit: str | None = None

    def __init__(self, name: str, revision: str | None, state_dir: Path) -> None:
        self.origin = self._name = name
        self._branch = self._revision = revision or "main"
        self._api = hub.HfApi(os.environ.get("HF_ENDPOINT"))
        self._checked = state_dir / "checked"
        # Each file's length by its name. None: the hub gave no listing, so use the cache alone.
        self._listing: dict[str, int | None] | None = None
        has_config = self.cached("config.json")
        if not has_config and not any(each.endswith(".gguf") for each in self._cached_names()):
            self._listing = with_retries(name, self._list)
            return
        try:
            self._listing = self._list()
        except (TransientError, ModelError) as error:
            log.info("using the cached model", model=name, cause=str(error))
            self.caveat = f". Only the cache could be searched: {error}"

    def fetch(self, name: str) -> Path | None:
        if self._listing is None:
            path = self.cached(name)
            if path and not self._intact(path):
                raise ModelError(
                    f"{path} is damaged; start once with the hub in reach to replace it"
                )
            return path and self._pin(path)
        if name not in self._listing:
            return None
        return with_retries(f"{self._name}/{name}", lambda: self._download(name))

    def names(self) -> Collection[str]:
        if self._listing is not None:
            return self._listing
        return self._cached_names()

    def cached(self, name: str) -> Path | None:
        try:
            path = hub.try_to_load_from_cache(self._name, name, revision=self._revision)
        except errors.HFValidationError as error:
            raise ModelError(f"{self._name} is not a valid hub name: {error}") from None
        return Path(path) if isinstance(path, str) else None

    def peek(self, name: str, count: int) -> bytes:
        if name not in (self._listing or ()):
            return b""
        endpoint = self._api.endpoint
        url = hub.hf_hub_url(self._name, name, revision=self._revision, endpoint=endpoint)
        return first_bytes(hub.get_session(), url, build_hf_headers(), count)

    def size(self, name: str) -> int | None:
        return (self._listing or {}).get(name)

    def address(self, name: str) -> str:
        return f"{self._name}:{name}"

    def keep(self) -> None:
        """Move the cache's branch to this commit."""
        ref = self._repo() / "refs" / self._branch
        with contextlib.suppress(OSError):  # the cache may be read-only
            if self.commit and self.commit != self._branch:
                ref.parent.mkdir(parents=True, exist_ok=True)
                (draft := ref.with_name(f"{ref.name}.{os.getpid()}.tmp")).write_text(self.commit)
                draft.replace(ref)

    def _repo(self) -> Path:
        return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self._name, repo_type="model"))

    def _list(self) -> dict[str, int | None]:
        try:
            info = self._api.model_info(
                self._name, revision=self._revision, timeout=LIST_TIMEOUT, files_metadata=True
            )
        except Exception as error:
            raise self._explain(error) from None
        # Files are asked for by commit, or the library would move the branch with the first one.
        self._revision = info.sha or self._revision
        return {file.rfilename: file.size for file in info.siblings or []}

    def _download(self, name: str) -> Path:
        download = partial(self._api.hf_hub_download, self._name, name, tqdm_class=Progress)
        for replace in (False, True):
            try:
                path = Path(download(revision=self._revision, force_download=replace))
            except Exception as error:
                raise self._explain(error) from None
            if self._intact(path):
                return self._pin(path)
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise TransientError("its hash is not the one that the hub gives")

    def _pin(self, path: Path) -> Path:
        """Take all later files from the commit of `path`, even if the branch moves."""
        snapshots = next(parent for parent in path.parents if parent.name == "snapshots")
        self.commit = self._revision = path.relative_to(snapshots).parts[0]
        if not (self._repo() / "refs" / self._branch).exists():  # there is no older one to spare
            self.keep()
        return path

    def _cached_names(self) -> set[str]:
        found = (
            path.relative_to(snapshot).as_posix()
            for snapshot in self._repo().glob("snapshots/*")
            for path in snapshot.rglob("*")
        )
        return set(filter(self.cached, found))

    def _intact(self, path: Path) -> bool:
        """Check a file by the hash that names it: a large file's SHA-256, or git's object id."""
        expected = path.readlink().name if path.is_symlink() else ""
        if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", expected):
            log.warning("the cache has no hash for this file, so it is unchecked", file=str(path))
            return True
        info = path.stat()
        receipt = self._checked / f"{expected}-{info.st_size}-{info.st_mtime_ns}"
        if receipt.exists():
            return True
        git_header = b"blob %d\0" % info.st_size
        digests = [hashlib.sha1(git_header)]
        if len(expected) == 64:  # git's ids are SHA-256 too in some repositories
            digests = [hashlib.sha256(), hashlib.sha256(git_header)]
        if not any(_hash_of(path, digest) == expected for digest in digests):
            return False
        self._checked.mkdir(parents=True, exist_ok=True)
        receipt.touch()
        return True

    def _explain(self, error: BaseException) -> Exception:
        """Reword a hub error, since the library's text can quote headers, and so the token."""
        while not isinstance(error, errors.HfHubHTTPError) and error.__cause__:
            error = error.__cause__
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return ModelError(
                f"{self._name} is gated. Accept its terms at https://huggingface.co/{self._name}, "
                "then set HF_TOKEN to a token from https://huggingface.co/settings/tokens"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return ModelError(f"{self._name} has no revision {self._revision!r} on the hub")
        if isinstance(error, errors.OfflineModeIsEnabled):
            return ModelError(f"HF_HUB_OFFLINE is set, so {self._name} cannot come from the hub")
        if status in (401, 403, 404):
            return ModelError(
                f"{self._name} is not a local folder, and the hub does not offer it "
                f"(HTTP {status}). Check the name; if the model is private or gated, set HF_TOKEN"
            )
        cause = f"HTTP {status}" if status else getattr(error, "strerror", "")
        message = f"no good answer from the hub ({cause or type(error).__name__})"
        return TransientError(message, getattr(response, "headers", None))


def _hash_of(path: Path, digest: "hashlib._Hash") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()
