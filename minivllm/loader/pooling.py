"""How a checkpoint's sentence-transformers files say that its embeddings are made."""

import json
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from minivllm.wire.messages import Manifest

POOLING_FILES = MODULES, CONFIG = "modules.json", "1_Pooling/config.json"
# Older files have a switch for each mode. Their vectors are joined in this order.
SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def read_pooling(folder: Path) -> dict[str, Any]:
    """A manifest's pooling fields. Files that we cannot follow turn off only embeddings."""
    modes = ["mean"]
    try:
        for module in _read(folder / MODULES, []):
            _check(module["type"].rpartition(".")[2], module["path"], folder)
        modes = []  # from here on, a fault is one that the `pooling` setting can mend
        return {"pooling": _modes(_read(folder / CONFIG, {}))}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"its sentence-transformers files cannot be followed: {error}"
        return {"pooling": modes, "cannot_embed": cause}


def override_pooling(manifest: Manifest, setting: str) -> Manifest:
    """The setting stands in for a mode that we lack, but not for a module such as `Dense`."""
    if setting == "auto":
        return manifest
    cause = manifest.cannot_embed if manifest.pooling else ""
    mode = "lasttoken" if setting == "last" else setting
    return replace(manifest, pooling=[mode], cannot_embed=cause)


def _read(path: Path, default: Any) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else default


def _check(kind: str, path: str, folder: Path) -> None:
    if kind not in ("Transformer", "Pooling", "Normalize"):
        raise ValueError(f"a {kind} module is not supported")
    if kind == "Pooling" and not (folder / path / "config.json").exists():
        raise ValueError(f"the pooling config must be {CONFIG}")


def _modes(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or [m for m, key in SWITCHES.items() if config.get(key)]
    modes = [named] if isinstance(named, str) else list(named) or ["mean"]
    if unknown := [mode for mode in modes if mode not in SWITCHES]:
        raise ValueError(f"the pooling mode {unknown[0]!r} is not supported")
    return modes
