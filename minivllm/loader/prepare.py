"""Fetch a model's files and describe them in a manifest, so that no stage needs transformers."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from minivllm.errors import ModelError
from minivllm.loader import pooling
from minivllm.loader.digests import file_digest, fingerprint
from minivllm.loader.files import Files, fetch_present, read_json
from minivllm.loader.formats.gguf.architectures import check_supported
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.formats.gguf.files import fetch_parts
from minivllm.loader.formats.safetensors_files import fetch_weights
from minivllm.loader.sources import Source, open_source
from minivllm.utils.logs import log
from minivllm.wire.messages import Manifest

DESCRIPTION_VERSION = 1  # raise it when `describe` would return something else for the same files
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
    if os.path.isfile(file := Path(model).expanduser()):
        return _prepare_gguf(instance, model, file.absolute(), state_dir, drafts_for)
    caveat = ""
    try:
        source = open_source(model, revision, state_dir)
        caveat = source.caveat
        # Small files first, so that a model we cannot run is refused before its weights come.
        files = _config(source, model) | _vocabulary(source, model) | fetch_present(source, EXTRAS)
        folder = _described(files, state_dir / "prepared")
        description = read_json(folder / "description.json")
        if drafts_for:
            _check_draft(model, description, drafts_for)
        weights = fetch_weights(source, model)
        config, *digests = (file_digest(p, state_dir) for p in (files["config.json"], *weights))
    except ModelError as error:
        raise ModelError(f"{error}{caveat}") from None
    except OSError as error:
        raise ModelError(f"cannot prepare {model}: {error}") from None
    return Manifest(
        instance=instance,
        name=model,
        weight_files=[str(path) for path in weights],
        weight_digests=digests,
        config_digest=config,
        tokenizer_file=str(folder / "tokenizer.json"),
        origin=source.origin,
        commit=source.commit,
        **description,
    )


def _prepare_gguf(
    instance: int, model: str, file: Path, state_dir: Path, drafts_for: Manifest | None
) -> Manifest:
    weights = fetch_parts(open_source(str(file.parent), None, state_dir), file.name)
    check_supported(Checkpoint(weights))
    digests = [file_digest(path, state_dir) for path in weights]
    key = hashlib.sha256(f"{DESCRIPTION_VERSION} {digests}".encode()).hexdigest()[:16]
    if not (folder := state_dir / "prepared" / key).exists():
        from minivllm.loader.formats.gguf.describe import describe

        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            (outputs := Path(work, "out")).mkdir()
            description = describe(weights, outputs / "tokenizer.json")
            (outputs / "description.json").write_text(json.dumps(description))
            outputs.rename(folder)
    description = read_json(folder / "description.json")
    if drafts_for:
        _check_draft(model, description, drafts_for)
    return Manifest(
        instance=instance,
        name=model,
        weight_files=[str(path) for path in weights],
        weight_digests=digests,
        config_digest=digests[0],
        tokenizer_file=str(folder / "tokenizer.json"),
        origin=str(file),
        **description,
    )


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
    if config.get("quantization_config"):
        raise ModelError(f"{model} is quantized; use its original, with precision = int8 or int4")
    return {"config.json": path}


def _vocabulary(source: Source, model: str) -> Files:
    for names in VOCABULARIES:
        if len(files := fetch_present(source, names)) == len(names):
            return files
    raise ModelError(
        f"{model} has no tokenizer.json, vocab.json with merges.txt, or tokenizer.model"
    )


def _described(files: Files, cache: Path) -> Path:
    """Importing transformers takes seconds, so its reading of the files is kept, by their hash."""
    digest = hashlib.sha256(f"{DESCRIPTION_VERSION} {version('transformers')}".encode())
    for path in files.values():
        digest.update(hashlib.sha256(path.name.encode() + path.read_bytes()).digest())
    folder = cache / digest.hexdigest()[:16]
    if not folder.exists():
        log.info("reading the model's config and tokenizer; later starts reuse the result")
        from minivllm.loader.describe import describe

        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as work:
            inputs, outputs = _tidy_copies(files, Path(work) / "in"), Path(work) / "out"
            outputs.mkdir()
            description = describe(inputs, outputs / "tokenizer.json")
            (outputs / "description.json").write_text(json.dumps(description))
            try:
                outputs.rename(folder)
            except OSError:
                if not folder.exists():  # else another process got there first
                    raise
    return folder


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
