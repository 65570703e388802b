"""A GGUF file that cannot run is refused by name, and most before any weight is read."""

import random
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from minivllm import LLM, ModelError
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.formats.gguf.files import fetch_checkpoint
from minivllm.loader.prepare import prepare
from minivllm.loader.sources import FolderSource
from tests.support.gguf_files import convert, write

NORM = "output_norm.weight"
NORM_TYPE = NORM.encode() + struct.pack("<IQ", 1, 54)  # what comes before the tensor's type
ONES = np.ones(54, np.float32)
DAMAGE = {
    "does not begin with GGUF": lambda data: b"<html>" + data,
    "is not a GGUF file": lambda data: b"",
    "is version 9 GGUF": lambda data: b"GGUF\x09" + data[5:],
    "its header has no end": lambda data: data[:2000],
    r"is cut short: it has [\d,]+ of [\d,]+ bytes": lambda data: data[:-100],
    "corrupt: its header has no name": lambda data: data[:69] + bytes(len(data)),
    f"{NORM} has the unknown type 77": lambda data: data.replace(
        NORM_TYPE + b"\0", NORM_TYPE + b"M"
    ),
    "does not follow": lambda data: data.replace(NORM_TYPE + b"\0", NORM_TYPE + b"\1"),
}
UNSUPPORTED = {
    "sends a token to 9 of 8 experts": {
        "metadata": {"llama.expert_count": 8, "llama.expert_used_count": 9}
    },
    "its GGUF type is 'adapter'": {"metadata": {"general.type": "adapter"}},
    "lacks the key llama.block_count": {"metadata": {"llama.block_count": None}},
    "unusable llama.attention.head_count": {"metadata": {"llama.attention.head_count": 0}},
    "has the tensor blk.1.*, which our llama does not": {"metadata": {"llama.block_count": 1}},
    "lacks the tensor blk.2": {"metadata": {"llama.block_count": 3}},
    "the rope scaling 'longrope'": {"metadata": {"llama.rope.scaling.type": "longrope"}},
    "attention in both directions": {"metadata": {"llama.attention.causal": False}},
    "has the tokenizer 't5'": {"metadata": {"tokenizer.ggml.model": "t5"}},
    "has the tensor cls.weight": {"tensors": {"cls.weight": (ONES, Kind.F32)}},
    f"{NORM} has the type I32": {"tensors": {NORM: (ONES.astype(np.int32), Kind.I32)}},
    "is big-endian GGUF": {"endianess": gguf.GGUFEndian.BIG},
}
BAD_WEIGHTS = {
    f"lacks the tensor {NORM}": None,
    rf"{NORM} \[50\], but its metadata implies \[54\]": (ONES[:50], Kind.F32),
    f"{NORM} has values that are not finite": (ONES * np.nan, Kind.F32),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture(scope="module")
def intact(tiny_llama, tmp_path_factory):
    convert(tiny_llama, path := tmp_path_factory.mktemp("intact") / "model.gguf")
    return path


@pytest.mark.parametrize("message", DAMAGE)
def test_damage(intact, path, message):
    path.write_bytes(DAMAGE[message](intact.read_bytes()))
    with pytest.raises(ModelError, match=f"{path}.*{message}"):
        prepare(1, str(path), None, path.parent)


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_what_we_lack(tiny_llama, path, message):
    convert(tiny_llama, path, **UNSUPPORTED[message])
    with pytest.raises(ModelError, match=f"{path}.*{message}"):
        prepare(1, str(path), None, path.parent)


@pytest.mark.parametrize("message", BAD_WEIGHTS)
def test_bad_weights(tiny_llama, path, message):
    convert(tiny_llama, path, tensors={NORM: BAD_WEIGHTS[message]})
    with pytest.raises(ModelError, match=message):
        LLM(path, backend="reference")


def test_an_architecture_that_we_lack(path):
    with pytest.raises(ModelError, match="has the architecture 'mamba'; from GGUF we run gpt2, "):
        LLM(write(path, "mamba", {}, {}))


def test_a_file_that_is_absent_or_has_a_revision(intact, path):
    with pytest.raises(ModelError, match=f"there is no file {path}"):
        LLM(path)
    with pytest.raises(ModelError, match="revision applies only"):
        LLM(intact, revision="main")


def test_a_split_file_with_a_part_absent_or_renamed(tiny_llama, path):
    convert(tiny_llama, path, split_max_tensors=12)
    first, second = sorted(path.parent.glob("*.gguf"))
    second.rename(path)
    with pytest.raises(ModelError, match=f"has no file {second.name}"):
        LLM(first)
    with pytest.raises(ModelError, match="is not part 1 of its model"):
        LLM(path)
    with pytest.raises(ModelError, match=r"must end in -00001-of-00002\.gguf"):
        LLM(first.replace(path))


def test_any_damage_to_the_header_is_a_model_error_or_goes_unseen(intact, path):
    data = intact.read_bytes()
    end = min(tensor.offset for tensor in Checkpoint([intact]).tensors.values())
    pick = random.Random(0)
    refused = 0
    for _ in range(300):
        at = pick.choice((pick.randrange(700), end - pick.randrange(1300)))
        path.write_bytes(data[:at] + pick.randbytes(1) + data[at + 1 :])
        try:
            fetch_checkpoint(FolderSource(path.parent), path.name)
        except ModelError:
            refused += 1
    assert refused > 200
