"""Work out which GGUF file, if any, the `model` setting names."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote

from minivllm.errors import ModelError
from minivllm.loader.formats.safetensors_files import INDEX, WEIGHTS
from minivllm.utils.logs import log

DEFAULT_TAG = "Q4_K_M"  # as in llama.cpp and Ollama
PART = re.compile(r"(?i)-(\d{5})-of-(\d{5})(?=\.gguf$)")
HUB = r"(?:https?://)?(?:huggingface\.co|hf\.co)/"
HUB_FILE = re.compile(
    rf"(?i){HUB}([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?#]+\.gguf)(?:\?download=true)?"
)
URL_FILE = re.compile(r"(?i)(https?://[^?#]+)/(?!.*%2F)([^/?#]+\.gguf)")
TAGGED = re.compile(rf"(?i)(?:{HUB})?(\w[\w.-]*/\w[\w.-]*):(.+)")
TAG = re.compile(r"(?i)(?<![a-z\d])((?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)FP4)\w*)")
NOT_MODELS = re.compile(r"(?i)(^|[/.-])mmproj|imatrix\.gguf$")  # image encoders, calibration data
WIDENED_TAG = re.compile(r"(UD-)?(IQ[123]|Q2|TQ|NVFP4)")  # in memory, these are as large as Q8_0


def split_name(model: str) -> tuple[str, str]:
    """Return the place for `open_source`, and the file or tag that is wanted there, if any."""
    if os.path.isfile(path := os.path.expanduser(model)):
        return str(Path(path).absolute().parent), Path(path).name
    if os.path.exists(path):
        return model, ""
    if found := HUB_FILE.fullmatch(model):
        return f"https://huggingface.co/{found[1]}/tree/{found[2]}", unquote(found[3])
    if found := URL_FILE.fullmatch(model):
        return found[1], unquote(found[2])
    if found := TAGGED.fullmatch(model):
        return found[1], found[2]
    if model.lower().endswith(".gguf") and "://" not in model:
        raise ModelError(f"there is no file {model}. For one on the hub, write owner/repo:Q4_K_M")
    return model, ""


def choose_file(place: str, names: Collection[str], wanted: str) -> str | None:
    """Return the GGUF file to run from among `names`, or None for a safetensors model."""
    if wanted in names or (wanted and not names):  # a web server lists nothing
        return wanted
    files = _models(names)
    if wanted:
        return _only(place, files, wanted)
    if not files or ("config.json" in names and (WEIGHTS in names or INDEX in names)):
        return None
    name = files[0] if len(files) == 1 else _only(place, files, DEFAULT_TAG)
    log.info("chose a GGUF file", file=name, choices=_choices(files))
    return name


def other_precisions(names: Collection[str], name: str) -> list[str]:
    """Return the files of the same model as `name` that might take less memory."""
    return [
        other
        for other in _models(names)
        if _without_tag(other) == _without_tag(name)
        and _tag(other) != _tag(name)
        and not WIDENED_TAG.match(_tag(other))
    ]


def _without_tag(name: str) -> str:
    return re.sub(r"[\W_]", "", TAG.sub("", PART.sub("", Path(name).name))).lower()


def _models(names: Collection[str]) -> list[str]:
    """Return each model's first file. One that is there both whole and split is taken whole."""
    found: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        if name.lower().endswith(".gguf") and not NOT_MODELS.search(name):
            found.setdefault(PART.sub("", name), name)
    return sorted(found.values())


def _only(place: str, files: list[str], wanted: str) -> str:
    matches = [name for name in files if wanted.upper() in (_tag(name), name.upper())]
    if len(matches) > 1:
        raise ModelError(f"{place} has several {wanted} files; name one of {', '.join(matches)}")
    if not files:
        raise ModelError(f"{place} has no GGUF files, so it has no {wanted}")
    if not matches:
        raise ModelError(f"{place} has no {wanted} file; the choices are {_choices(files)}")
    return matches[0]


def _tag(name: str) -> str:
    tags = TAG.findall(name)
    return str(tags[-1]).upper() if tags else ""


def _choices(files: list[str]) -> str:
    """List each file by its tag, or by its name if the tag is not its own."""
    tags = list(map(_tag, files))
    pairs = zip(tags, files, strict=True)
    return ", ".join(tag if tag and tags.count(tag) == 1 else name for tag, name in pairs)
