"""Fetch a model's files and describe them in a manifest, so that no stage needs transformers."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from minivllm.errors import ModelError
from minivllm.loader import pooling
from minivllm.loader.digests import file_digest, fingerprint
from minivllm.loader.files import Files, fetch_present, read_json
from minivllm.loader.formats.gguf.files import fetch_checkpoint
from minivllm.loader.formats.gguf.naming import choose_file, split_name
from minivllm.loader.formats.quantization_config import read_quantization
from minivllm.loader.formats.safetensors_files import fetch_weights
from minivllm.loader.sources import Source, open_source
from minivllm.utils.logs import log
from minivllm.wire.messages import Manifest

DESCRIPTION_VERSION = 3  # raise it when `describe` would return something else for the same files
EXTRAS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    pooling.MODULES,
    pooling.CONFIG,
)
VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",))


def prepare(
    instance: int, model: str, revision: str | None, state_dir: Path, draft: str | None = None
) -> Manifest:
    manifest = _prepare(instance, model, revision, state_dir)
    if draft:
        manifest.draft = _prepare(instance, draft, None, state_dir, drafts_for=manifest)
    return manifest


def fetch_here(model: Manifest, state_dir: Path) -> Manifest:
    """Give a manifest that another machine made the paths of this machine's copy of the model."""
    model = replace(model, draft=model.draft and fetch_here(model.draft, state_dir))
    if all(os.access(path, os.R_OK) for path in (*model.weight_files, model.tokenizer_file)):
        return model
    own = _prepare(model.instance, model.origin, model.commit, state_dir)
    if (fingerprint(own), own.vocabulary_digest) != (fingerprint(model), model.vocabulary_digest):
        raise ModelError(f"the files of {model.origin} differ from the server's")
    return replace(model, weight_files=own.weight_files, tokenizer_file=own.tokenizer_file)


def _prepare(
    instance: int,
    model: str,
    revision: str | None,
    state_dir: Path,
    drafts_for: Manifest | None = None,
) -> Manifest:
    caveat = ""
    try:
        place, wanted = split_name(model)
        source = open_source(place, revision, state_dir)
        caveat = source.caveat
        if name := choose_file(place, source.names(), wanted):
            fields = _gguf_fields(source, name, model, state_dir, drafts_for)
        else:
            fields = _safetensors_fields(source, model, state_dir, drafts_for)
        weights = fields.pop("weight_files")
        digests = [file_digest(path, state_dir) for path in weights]
    except ModelError as error:
        raise ModelError(f"{error}{caveat}") from None
    except OSError as error:
        raise ModelError(f"cannot prepare {model}: {error}") from None
    return Manifest(
        instance=instance,
        name=model,
        weight_files=[str(path) for path in weights],
        weight_digests=digests,
        commit=source.commit,
        **fields,
    )


def _safetensors_fields(
    source: Source, model: str, state_dir: Path, drafts_for: Manifest | None
) -> dict[str, Any]:
    """Small files come first, so that a model we cannot run is refused before its weights come."""
    files = _config(source, model) | _vocabulary(source, model) | fetch_present(source, EXTRAS)
    hashes = (hashlib.sha256(p.name.encode() + p.read_bytes()).digest() for p in files.values())
    description = _described(b"".join(hashes), partial(_describe_folder, files), state_dir)
    if drafts_for:
        _check_draft(model, description, drafts_for)
    decoder = description["decoder"]
    return description | {
        "quantization": read_quantization(source, model, files["config.json"], decoder),
        "weight_files": fetch_weights(source, model),
        "config_digest": file_digest(files["config.json"], state_dir),
        "origin": source.origin,
    }


def _gguf_fields(
    source: Source, name: str, model: str, state_dir: Path, drafts_for: Manifest | None
) -> dict[str, Any]:
    checkpoint = fetch_checkpoint(source, name)
    digest = checkpoint.config_digest()
    description = _described(digest.encode(), partial(_describe_gguf, checkpoint.files), state_dir)
    if drafts_for:
        _check_draft(model, description, drafts_for)
    return description | {
        "weight_files": checkpoint.files,
        "config_digest": digest,
        "origin": source.address(name),
    }


def _check_draft(draft: str, description: dict[str, Any], target: Manifest) -> None:
    if description["vocabulary_digest"] != target.vocabulary_digest:
        raise ModelError(
            f"the draft_model {draft} has another vocabulary than {target.name}; "
            "use a smaller model of the same family, or speculation = ngram"
        )
    if cause := description["cannot_generate"]:
        raise ModelError(f"the draft_model {draft} cannot generate: {cause}")


def _config(source: Source, model: str) -> Files:
    path = source.fetch("config.json")
    if path is None:
        raise ModelError(f"{model} has no config.json, so it is not a model folder")
    config = read_json(path)
    if not isinstance(config.get("model_type"), str):
        raise ModelError(f"the config.json of {model} names no model_type")
    return {"config.json": path}


def _vocabulary(source: Source, model: str) -> Files:
    for names in VOCABULARIES:
        if len(files := fetch_present(source, names)) == len(names):
            return files
    raise ModelError(
        f"{model} has no tokenizer.json, vocab.json with merges.txt, or tokenizer.model"
    )


def _described(
    key: bytes, describe: Callable[[Path], dict[str, Any]], state_dir: Path
) -> dict[str, Any]:
    """Importing transformers takes seconds, so what `describe` returns and writes is kept."""
    digest = hashlib.sha256(f"{DESCRIPTION_VERSION} {version('transformers')}".encode() + key)
    folder = state_dir / "prepared" / digest.hexdigest()[:16]
    if not folder.exists():
        log.info("reading the model's config and tokenizer; later starts reuse the result")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            (outputs := Path(work) / "out").mkdir()
            description = describe(outputs / "tokenizer.json")
            (outputs / "description.json").write_text(json.dumps(description))
            try:
                outputs.rename(folder)
            except OSError:
                if not folder.exists():  # else another process got there first
                    raise
    description = read_json(folder / "description.json")
    return description | {"tokenizer_file": str(folder / "tokenizer.json")}


def _describe_gguf(files: list[Path], tokenizer_file: Path) -> dict[str, Any]:
    from minivllm.loader.formats.gguf.describe import describe

    return describe(files, tokenizer_file)


def _describe_folder(files: Files, tokenizer_file: Path) -> dict[str, Any]:
    from minivllm.loader.describe import describe

    with tempfile.TemporaryDirectory(dir=tokenizer_file.parent) as inputs:
        return describe(_tidy_copies(files, Path(inputs)), tokenizer_file)


def _tidy_copies(files: Files, folder: Path) -> Path:
    """Copy the files that were hashed, without the byte order marks that transformers rejects."""
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".jinja"):
            data = path.read_bytes()
            with contextlib.suppress(UnicodeError):  # transformers reports a damaged template
                data = data.decode(json.detect_encoding(data)).encode()
            (folder / name).write_bytes(data)
        elif name.endswith(".json") and name not in (pooling.MODULES, pooling.CONFIG):
            (folder / name).write_text(json.dumps(read_json(path)))
        else:
            shutil.copyfile(path, folder / name)
    return folder
