"""Know a model's files by their content, without reading gigabytes at every start."""

import hashlib
import os
import re
from pathlib import Path

from minivllm.errors import ModelError
from minivllm.wire.messages import Manifest


def file_digest(path: Path, state_dir: Path) -> str:
    """SHA-256, remembered for as long as the file system says that the file is untouched."""
    info = path.stat()
    stamp = (path.resolve(), info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
    memo = state_dir / "digests" / hashlib.sha256(repr(stamp).encode()).hexdigest()[:32]
    if memo.exists() and re.fullmatch("[0-9a-f]{64}", digest := memo.read_text(errors="replace")):
        return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    memo.parent.mkdir(parents=True, exist_ok=True)
    (spare := memo.with_suffix(f".{os.getpid()}")).write_text(digest)
    spare.replace(memo)
    return digest


def check_unchanged(manifest: Manifest, state_dir: Path) -> None:
    """Refuse changed weights: a restarted worker would change the streams that it took over."""
    for path, digest in zip(manifest.weight_files, manifest.weight_digests, strict=True):
        try:
            if file_digest(Path(path), state_dir) != digest:
                raise ModelError(
                    f"{path} has changed since it was loaded; restore it, or swap to it"
                )
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None


def fingerprint(manifest: Manifest) -> str:
    """A hash of the config and the weights. Snapshots carry it, so no release may change it."""
    parts = [manifest.config_digest, *manifest.weight_digests]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()
