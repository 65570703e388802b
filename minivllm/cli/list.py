"""`minivllm list`: the downloaded models, and the disk that they and our caches take."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub

from minivllm.loader.formats.gguf.naming import PART
from minivllm.settings import EngineSettings, load_settings
from minivllm.utils import state
from minivllm.utils.terminal import print_note, print_table, size_text


def run(options: dict[str, Any]) -> int:
    state_dir = load_settings(EngineSettings, options).state_dir
    if models := sorted([*_from_the_hub(), *_from_urls(state_dir)]):
        print_table(["model", "size"], [(name, size_text(size)) for name, size in models], 1)
    else:
        print_note("no model has been downloaded; `minivllm pull MODEL` gets one")
    sizes = {
        what: state.size(state_dir / name) for name, what in (state.CACHES | state.KEPT).items()
    }
    if held := [(what, size_text(size)) for what, size in sizes.items() if size]:
        print()
        print_table([f"in {state_dir}", "size"], held, 1)
    return 0


def _from_the_hub() -> Iterator[tuple[str, int]]:
    """Yield the names that `model` takes. Other programs share this cache."""
    with contextlib.suppress(huggingface_hub.CacheNotFound):
        for repo in huggingface_hub.scan_cache_dir().repos:
            files = {f.blob_path: f for revision in repo.revisions for f in revision.files}
            sizes = Counter[str]()
            for file in files.values():
                sizes[_gguf_name(file.file_name)] += file.size_on_disk
            if not any(file.file_name.endswith(".safetensors") for file in files.values()):
                del sizes[""]
            for name, size in sizes.items() if repo.repo_type == "model" else ():
                yield repo.repo_id + f":{name}" * bool(name), size


def _from_urls(state_dir: Path) -> Iterator[tuple[str, int]]:
    for folder in state_dir.glob("downloads/*"):
        origin = str(folder)  # which is a model folder too
        with contextlib.suppress(OSError):
            origin = (folder / state.ORIGIN).read_text()
        sizes = Counter[str]()
        for path in folder.glob("[!.]*"):
            sizes[_gguf_name(path.name)] += state.size(path)
        yield from ((origin + f"/{name}" * bool(name), size) for name, size in sizes.items())


def _gguf_name(file: str) -> str:
    """Each GGUF file is a model, named by its first part. Any other file is of the model ""."""
    first = PART.sub(r"-00001-of-\2", file)
    return first if file.lower().endswith(".gguf") else ""
