"""Fetch a model's files and describe them in a manifest, so that no stage needs transformers."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from minivllm.errors import ModelError
from minivllm.loader.budget import Budget, OtherFiles
from minivllm.loader.digests import file_digest, fingerprint
from minivllm.loader.files import Files, fetch_present, read_json
from minivllm.loader.formats.gguf.files import fetch_checkpoint
from minivllm.loader.formats.gguf.naming import choose_file, split_name
from minivllm.loader.formats.quantization_config import read_quantization
from minivllm.loader.formats.safetensors_files import fetch_weights
from minivllm.loader.pooling import fetch_pooling_files, is_pooling_file
from minivllm.loader.rerankers import apply_pooling_setting
from minivllm.loader.screening import check_adapter, check_config
from minivllm.loader.sizes import Footprint, footprint_of
from minivllm.loader.sources import Source, open_source
from minivllm.loader.survey import other_gguf_files, survey_gguf, survey_safetensors
from minivllm.loader.tied_head import has_own_head
from minivllm.loader.vision import VISION_FILES, with_tower
from minivllm.utils.logs import log
from minivllm.utils.text import decode
from minivllm.wire.messages import Manifest
from minivllm.wire.messages.pooling import PoolerConfig

DESCRIPTION_VERSION = 5  # raise it when `describe` would return something else for the same files
TOKENIZER, DESCRIPTION, CHECKSUM = "tokenizer.json", "description.json", "sha256"  # in state_dir
EXTRAS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    *VISION_FILES,
)
VOCABULARIES = (
    ("tokenizer.json",),
    ("vocab.json", "merges.txt"),
    ("tokenizer.model",),
    ("vocab.txt",),
)


class Located(NamedTuple):
    """A model that has been found. Its weights may have yet to be downloaded."""

    name: str
    source: Source
    survey: Callable[[], Footprint]
    # Returns the manifest's fields that depend on the format. A draft model is given its target.
    fetch: Callable[[Manifest | None], dict[str, Any]]
    other_files: OtherFiles | None = None


def prepare(
    instance: int,
    model: str,
    revision: str | None,
    state_dir: Path,
    draft: str | None = None,
    budget: Budget | None = None,
    pooling: str = "auto",
) -> Manifest:
    """With a `budget`, a model that cannot fit is refused before any weights are downloaded."""
    main = _locate(model, revision, state_dir)
    drafter = _locate(draft, None, state_dir) if draft else None
    footprints = [_survey(each) for each in (main, drafter) if each]
    if budget:
        budget.check(model, footprints, main.other_files)
    manifest = _fetch(instance, main, state_dir)
    manifest.draft = drafter and _fetch(instance, drafter, state_dir, drafts_for=manifest)
    if budget and not all(each.exact for each in footprints):
        budget.check(model, [footprint_of(each) for each in (manifest, manifest.draft) if each])
    return _of_some_use(apply_pooling_setting(manifest, pooling))


def _of_some_use(model: Manifest) -> Manifest:
    if model.pooler.bidirectional and model.cannot_embed and not model.pooler.classifier:
        raise ModelError(f"{model.name} is an encoder that cannot embed: {model.cannot_embed}")
    return model


def fetch_here(model: Manifest, state_dir: Path, budget: Budget | None = None) -> Manifest:
    """Give a manifest that another machine made the paths of this machine's copy of the model."""
    if budget:
        both = filter(None, (model, model.draft))
        budget.check(model.name, [_footprint_anywhere(each, state_dir) for each in both])
    model = replace(model, draft=model.draft and fetch_here(model.draft, state_dir))
    if _is_here(model):
        return model
    own = _fetch(model.instance, _locate(model.origin, model.commit, state_dir), state_dir)
    if (fingerprint(own), own.vocabulary_digest) != (fingerprint(model), model.vocabulary_digest):
        raise ModelError(f"the files of {model.origin} differ from the server's")
    return replace(model, weight_files=own.weight_files, tokenizer_file=own.tokenizer_file)


def _is_here(model: Manifest) -> bool:
    return all(os.access(path, os.R_OK) for path in (*model.weight_files, model.tokenizer_file))


def _footprint_anywhere(model: Manifest, state_dir: Path) -> Footprint:
    if _is_here(model):
        return footprint_of(model)
    return _survey(_locate(model.origin, model.commit, state_dir))


@contextlib.contextmanager
def _explained(model: str, caveat: str = "") -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{error}{caveat}") from None
    except OSError as error:
        raise ModelError(f"cannot prepare {model}: {error}") from None


def _locate(model: str, revision: str | None, state_dir: Path) -> Located:
    with _explained(model):
        place, wanted = split_name(model)
        source = open_source(place, revision, state_dir)
    with _explained(model, source.caveat):
        if name := choose_file(place, source.names(), wanted):
            return _locate_gguf(source, name, model, state_dir)
        return _locate_safetensors(source, model, state_dir)


def _survey(model: Located) -> Footprint:
    with _explained(model.name, model.source.caveat):
        return model.survey()


def _fetch(
    instance: int, model: Located, state_dir: Path, drafts_for: Manifest | None = None
) -> Manifest:
    with _explained(model.name, model.source.caveat):
        fields = model.fetch(drafts_for)
        weights = fields.pop("weight_files")
        fields["vision"] = with_tower(fields.get("vision"), weights)
        fields["pooler"] = msgspec.convert(fields["pooler"], PoolerConfig)
        weights += _fetch_heads(model.source, fields)
        digests = [file_digest(path, state_dir) for path in weights]
        if fields["decoder"]["tie_word_embeddings"] and has_own_head(weights, digests, state_dir):
            log.warning("config.json ties lm_head to the embedding, but it has its own weights")
            fields["decoder"] = fields["decoder"] | {"tie_word_embeddings": False}
    model.source.keep()
    return Manifest(
        instance=instance,
        name=model.name,
        weight_files=[str(path) for path in weights],
        weight_digests=digests,
        commit=model.source.commit,
        **fields,
    )


def _fetch_heads(source: Source, fields: dict[str, Any]) -> list[Path]:
    """Fetch the weights of the layers that follow pooling. Without them a model cannot embed."""
    pooler: PoolerConfig = fields["pooler"]
    files = fetch_present(source, pooler.files)
    if missing := [name for name in pooler.files if name not in files]:
        fields["cannot_embed"] = f"it has no {missing[0]}, and pickled weights are never loaded"
        fields["pooler"] = replace(pooler, layers=[], classifier=None)
        return []
    return [files[name] for name in pooler.files]


def _locate_safetensors(source: Source, model: str, state_dir: Path) -> Located:
    """Small files come first, so that a model we cannot run is refused before its weights come."""
    files = _config(source, model) | _vocabulary(source, model) | fetch_present(source, EXTRAS)
    files |= fetch_pooling_files(source)
    hashes = (hashlib.sha256(name.encode() + p.read_bytes()).digest() for name, p in files.items())
    description = _described(b"".join(hashes), partial(_describe_folder, files), state_dir)
    config, decoder = files["config.json"], description["decoder"]
    scheme = read_quantization(source, model, config, decoder)

    def fetch(drafts_for: Manifest | None) -> dict[str, Any]:
        if drafts_for:
            _check_draft(model, description, drafts_for)
        return description | {
            "quantization": scheme,
            "weight_files": fetch_weights(source, model),
            "config_digest": file_digest(config, state_dir),
            "origin": source.origin,
        }

    survey = partial(survey_safetensors, source, read_json(config), decoder, scheme)
    return Located(model, source, survey, fetch)


def _locate_gguf(source: Source, name: str, model: str, state_dir: Path) -> Located:
    def fetch(drafts_for: Manifest | None) -> dict[str, Any]:
        checkpoint = fetch_checkpoint(source, name)
        digest = checkpoint.config_digest()
        describe = partial(_describe_gguf, checkpoint.files)
        description = _described(digest.encode(), describe, state_dir)
        if drafts_for:
            _check_draft(model, description, drafts_for)
        return description | {
            "weight_files": checkpoint.files,
            "config_digest": digest,
            "origin": source.address(name),
        }

    survey = partial(survey_gguf, source, name)
    return Located(model, source, survey, fetch, partial(other_gguf_files, source, name))


def _check_draft(draft: str, description: dict[str, Any], target: Manifest) -> None:
    if target.pooler.bidirectional:
        raise ModelError(f"{target.name} is an encoder, so it cannot have a draft_model")
    if description["vocabulary_digest"] != target.vocabulary_digest:
        raise ModelError(
            f"the draft_model {draft} has another vocabulary than {target.name}; "
            "use a smaller model of the same family, or speculation = ngram"
        )
    if cause := description["cannot_generate"]:
        raise ModelError(f"the draft_model {draft} cannot generate: {cause}")


def _config(source: Source, model: str) -> Files:
    path = source.fetch("config.json")
    check_adapter(source, model, has_config=path is not None)
    if path is None:
        raise ModelError(f"{model} has no config.json, so it is not a model folder")
    config = read_json(path)
    if not isinstance(config.get("model_type"), str):
        raise ModelError(f"the config.json of {model} names no model_type")
    check_config(config)
    return {"config.json": path}


def _vocabulary(source: Source, model: str) -> Files:
    for names in VOCABULARIES:
        if len(files := fetch_present(source, names)) == len(names):
            return files
    raise ModelError(
        f"{model} has no tokenizer.json, vocab.json with merges.txt, tokenizer.model or vocab.txt"
    )


def _described(
    key: bytes, describe: Callable[[Path], dict[str, Any]], state_dir: Path
) -> dict[str, Any]:
    """Importing transformers takes seconds, so what `describe` returns and writes is kept."""
    digest = hashlib.sha256(f"{DESCRIPTION_VERSION} {version('transformers')}".encode() + key)
    folder = state_dir / "prepared" / digest.hexdigest()[:16]
    if not _is_intact(folder):
        log.info("reading the model's config and tokenizer; later starts reuse the result")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as name:
            work = Path(name)
            (work / DESCRIPTION).write_text(json.dumps(describe(work / TOKENIZER)))
            (work / CHECKSUM).write_bytes(_checksum(work))
            folder.mkdir(exist_ok=True)
            for file in (TOKENIZER, DESCRIPTION, CHECKSUM):  # another process may do the same
                (work / file).replace(folder / file)
    return read_json(folder / DESCRIPTION) | {"tokenizer_file": str(folder / TOKENIZER)}


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / CHECKSUM).read_bytes() == _checksum(folder)
    except OSError:
        return False


def _checksum(folder: Path) -> bytes:
    data = b"".join((folder / file).read_bytes() for file in (TOKENIZER, DESCRIPTION))
    return hashlib.sha256(data).hexdigest().encode()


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
                data = decode(data).encode()
            (folder / name).write_bytes(data)
        elif name.endswith(".json") and not is_pooling_file(name):
            (folder / name).write_text(json.dumps(read_json(path)))
        else:
            shutil.copyfile(path, folder / name)
    return folder
