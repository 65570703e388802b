import codecs
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from minivllm import LLM, ModelError
from tests.support import tiny
from tests.support.engine import greedy

WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def configured(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def with_tensor(name, value):
    def change(folder):
        tensors = load_file(folder / WEIGHTS) | {name: value}
        save_file({k: v for k, v in tensors.items() if v is not None}, folder / WEIGHTS)

    return change


def with_index(shard):
    def change(folder):
        (folder / WEIGHTS).rename(folder.parent / "outside.safetensors")
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {"x": shard}}))

    return change


DAMAGE = {
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "config.json is not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "names no model_type": configured(model_type=None),
    "is quantized with hqq": configured(quantization_config={"quant_method": "hqq"}),
    "config.json is not usable": configured(num_hidden_layers="two"),
    r"is \[83, 54\] \+ \[83, 54\], but config.json implies \[2, 54\]": configured(
        intermediate_size=1
    ),
    "has no tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "Pickled weights": lambda folder: (folder / WEIGHTS).rename(folder / "pytorch_model.bin"),
    "not a readable safetensors file": lambda folder: (folder / WEIGHTS).write_bytes(b"0" * 99),
    "has no tensor norm.weight": with_tensor("model.norm.weight", None),
    "is torch.int8": with_tensor("model.norm.weight", torch.ones(54, dtype=torch.int8)),
    "not a safetensors file beside it": with_index("../outside.safetensors"),
    "lacks part-2.safetensors": with_index("part-2.safetensors"),
    "generation_config.json is not usable: top_p": lambda folder: tiny.edit_json(
        folder / "generation_config.json", top_p=7
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_the_error_names_the_cause(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


def test_a_path_that_is_no_folder(tmp_path):
    with pytest.raises(ModelError, match="is not a folder, a hub name or an HTTP"):
        LLM(tmp_path / "absent")


def test_a_path_that_cannot_be_looked_at():
    with pytest.raises(ModelError, match="File name too long"):
        LLM("a" * 300)


def test_revision_is_not_ignored_for_a_folder(folder):
    with pytest.raises(ModelError, match="revision applies only"):
        LLM(folder, revision="main")


def test_weights_too_large_for_fp16(folder):
    with_tensor("lm_head.weight", torch.full((tiny.VOCAB_SIZE, 54), 1e6))(folder)
    with pytest.raises(ModelError, match="lm_head has values too large"):
        LLM(folder, precision="fp16")


def test_code_in_the_folder_never_runs(folder, tmp_path):
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    configured(auto_map={"AutoConfig": "custom.Config"})(folder)
    tiny.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", None]})
    assert len(LLM(folder).generate("dog", greedy(2))[0].token_ids) == 2
    assert not (tmp_path / "ran").exists()


def test_json_with_a_byte_order_mark_and_crlf(folder, tiny_llama):
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    params = greedy(8, seed=0)
    assert LLM(folder).generate("My dog", params) == LLM(tiny_llama).generate("My dog", params)
