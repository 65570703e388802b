"""Keep a copy of each loaded adapter, so that a new worker gets it even if its folder changes."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from msgspec.structs import replace

from minivllm.errors import RequestError
from minivllm.wire.messages import Adapter

FILES = ("adapter_config.json", "adapter_model.safetensors")


class AdapterFiles:
    def __init__(self, state_dir: Path, model: str) -> None:
        """`model` is a fingerprint: one model's unloading must not take another's copy."""
        self._root = state_dir / "adapters" / model

    def keep(self, adapter: Adapter) -> Adapter:
        """Return the adapter as its copy, with its digest."""
        digest = adapter.digest
        if not (digest and (self._root / digest).is_dir()):
            try:
                digest = self._copy(Path(adapter.folder))
            except OSError as error:
                raise _unusable(adapter, f"{error.filename}: {error.strerror}") from None
        if adapter.digest not in ("", digest):
            raise _unusable(adapter, f"{adapter.folder} has changed, or differs between machines")
        return replace(adapter, folder=str(self._root / digest), digest=digest)

    def drop(self, digest: str) -> None:
        shutil.rmtree(self._root / digest, ignore_errors=True)

    def _copy(self, folder: Path) -> str:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._root) as scratch:
            (copy := Path(scratch, "copy")).mkdir()
            whole = hashlib.sha256()
            for name in FILES:
                with shutil.copyfile(folder / name, copy / name).open("rb") as file:
                    whole.update(hashlib.file_digest(file, "sha256").digest())
            kept = self._root / whole.hexdigest()[:32]
            try:
                copy.rename(kept)
            except OSError:
                if not kept.is_dir():  # else another worker has made it
                    raise
        return kept.name


def _unusable(adapter: Adapter, cause: str) -> RequestError:
    return RequestError(f"the adapter {adapter.name} cannot be read: {cause}", "invalid_adapter")
