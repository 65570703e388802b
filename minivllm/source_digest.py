"""Tell one state of our own code from another, which the version number does not."""

import hashlib
from collections.abc import Iterable
from pathlib import Path


def source_digest(sources: Iterable[Path], key: str = "") -> str:
    """Read as text, so that a checkout's line endings make no difference."""
    digest = hashlib.sha256(key.encode())
    for source in sources:
        digest.update(source.read_text("utf-8").encode())
    return digest.hexdigest()
