"""Checkpoints whose files say more, less or other than the usual ones do."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from minivllm import LLM, ModelError, RequestError, SamplingParams
from minivllm.loader.prepare import prepare
from minivllm.loader.screening import VISION
from tests.support import tiny
from tests.support.engine import EXACT, generate_with_logits, greedy, logprob_error, oracle
from tests.support.gguf_files import convert

WEIGHTS = "model.safetensors"
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def error_from_transformers(folder, length=20):
    prompt = tiny.ids(length)
    [result] = generate_with_logits(LLM(folder, **EXACT), [prompt], greedy(3))
    return logprob_error(oracle(folder), prompt, *result)


@pytest.mark.parametrize("stored", ["two tables", "one table twice", "only the head"])
def test_a_head_that_the_config_ties(stored, folder, state_dir):
    tensors = load_file(folder / WEIGHTS)
    if stored == "one table twice":
        tensors[HEAD] = tensors[EMBEDDING].clone()
    if stored == "only the head":
        del tensors[EMBEDDING]
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert error_from_transformers(folder) < 0.002
    decoder = prepare(1, str(folder), None, state_dir).decoder  # which keys the packed weights
    assert decoder["tie_word_embeddings"] == (stored != "two tables")


def test_every_file_s_end_tokens_end_a_reply(folder, state_dir):
    tiny.edit_json(folder / "config.json", eos_token_id=[7, -1])
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[8.0, 10**6], top_k=50.0)
    manifest = prepare(1, str(folder), None, state_dir)
    assert manifest.eos_tokens == [8, 7, tiny.tokenizer().eos_token_id]
    assert repr(manifest.sampling["top_k"]) == "50"
    params = [SamplingParams(logit_bias={end: 100}) for end in manifest.eos_tokens]
    replies = LLM(folder).generate(["My"] * 3, params)
    assert [(each.finish_reason, len(each.token_ids)) for each in replies] == [("stop", 1)] * 3


def test_an_end_token_that_no_file_states_ends_nothing(folder, state_dir):
    """`LlamaConfig` would supply 2."""
    config = json.loads((folder / "config.json").read_text())
    del config["eos_token_id"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink()
    tiny.edit_json(folder / "tokenizer_config.json", eos_token="<s>")
    assert prepare(1, str(folder), None, state_dir).eos_tokens == [1]
    (folder / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(ModelError, match="eos_token_id is not usable: '</s>'"):
        prepare(1, str(folder), None, state_dir)


def test_yarn_extends_a_context_that_the_config_leaves_short(folder, state_dir):
    rope = YARN | {"rope_theta": 1e4}
    tiny.edit_json(folder / "config.json", rope_parameters=rope, max_position_embeddings=256)
    assert prepare(1, str(folder), None, state_dir).context_length == 1024
    assert error_from_transformers(folder, length=600) < 0.002


def test_yarn_extends_a_gguf_file_s_context(tiny_llama, tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 256}
    metadata = {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    metadata["llama.context_length"] = 256
    convert(tiny_llama, path := tmp_path / "model.gguf", metadata=metadata)
    assert prepare(1, str(path), None, tmp_path).context_length == 1024


@pytest.mark.parametrize("pooling", ["auto", "mean", "last", "cls"])
def test_the_pooling_setting(pooling, tiny_llama):
    prompt = tiny.ids(30)
    with torch.no_grad():
        states = oracle(tiny_llama).model(torch.tensor([prompt])).last_hidden_state[0]
    right = {"last": states[-1], "cls": states[0]}.get(pooling, states.mean(0))
    [vector] = LLM(tiny_llama, pooling=pooling, **EXACT).embed(prompt)
    assert vector == pytest.approx((right / right.norm()).tolist(), abs=1e-4)


def test_the_pooling_setting_replaces_a_mode_but_not_a_module(folder, tiny_llama):
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "median"}')
    assert LLM(folder, pooling="mean").embed("My dog") == LLM(tiny_llama).embed("My dog")
    (folder / "modules.json").write_text('[{"type": "models.CNN", "path": "2_CNN"}]')
    with pytest.raises(RequestError, match="a CNN module"):
        LLM(folder, pooling="mean").embed("My dog")


@pytest.mark.parametrize("damage", ["cut", "zeroed", "gone"])
def test_damaged_files_in_the_state_folder_are_made_again(damage, tiny_llama, tmp_path):
    expected = prepare(1, str(tiny_llama), None, tmp_path)
    for file in [*tmp_path.glob("prepared/*/*"), *tmp_path.glob("digests/*")]:
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2] if damage == "cut" else bytes(len(whole)))
        if damage == "gone":
            file.unlink()
        assert prepare(1, str(tiny_llama), None, tmp_path) == expected
        assert file.read_bytes() == whole


REFUSED = [
    ("both directions", {"model_type": "llama", "is_causal": False}),
    ("both directions", {"model_type": "gemma3", "text_config": {"is_causal": False}}),
    ("both directions", {"model_type": "gemma3_text", "use_bidirectional_attention": True}),
    ("its head", {"model_type": "bert", "architectures": ["BertForTokenClassification"]}),
    ("its head", {"model_type": "qwen2", "architectures": ["Qwen2ForRewardModel"]}),
    ("is an encoder, and", {"model_type": "deberta-v2"}),
    ("is an encoder, and", {"model_type": "new", "architectures": ["NewForMaskedLM"]}),
    ("an encoder-decoder", {"model_type": "whisper", "is_encoder_decoder": True}),
    ("a vision model", {"model_type": "qwen2_5_vl"}),
    ("a vision model", {"model_type": "vit", "patch_size": 16}),
]
PREPARE_EACH = """
import pathlib, sys
from minivllm.errors import ModelError
from minivllm.loader.prepare import prepare
for folder in sys.argv[1:]:
    try:
        prepare(1, folder, None, pathlib.Path(folder))
    except ModelError as error:
        print(error)
assert not {"transformers", "torch"} & set(sys.modules)
"""


def test_other_kinds_of_model_are_named_without_weights_or_transformers(tmp_path):
    cases = [("config.json", *each) for each in REFUSED]
    cases.append(("adapter_config.json", "is a LoRA adapter", {"peft_type": "LORA"}))
    folders = [tmp_path / str(number) for number in range(len(cases))]
    for folder, (name, _, content) in zip(folders, cases, strict=True):
        folder.mkdir()
        (folder / name).write_text(json.dumps(content))
    command = [sys.executable, "-c", PREPARE_EACH, *folders]
    errors = subprocess.check_output(command, text=True).splitlines()
    for error, (_, cause, _) in zip(errors, cases, strict=True):
        assert cause in error


def test_no_vision_model_is_refused_whose_text_model_transformers_could_run():
    runnable = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    assert "gemma3" in runnable and not list(filter(VISION.match, runnable))


def test_an_adapter_beside_weights_is_not_passed_over_in_silence(folder, state_dir):
    (folder / "adapter_config.json").write_text("{}")
    with capture_logs() as logs:
        prepare(1, str(folder), None, state_dir)
    assert any("LoRA adapter" in each["event"] and each["log_level"] == "warning" for each in logs)
    (folder / WEIGHTS).rename(folder / "adapter_model.safetensors")
    with pytest.raises(ModelError, match="is a LoRA adapter"):
        prepare(1, str(folder), None, state_dir)


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("a LoRA adapter", {"metadata": {"general.type": "adapter"}}),
        ("a classifier", {"tensors": {"cls.output.weight": (np.ones((2, 54), "f"), Kind.F32)}}),
    ],
)
def test_other_kinds_of_gguf_file_are_named(cause, change, tiny_llama, tmp_path):
    convert(tiny_llama, path := tmp_path / "model.gguf", **change)
    with pytest.raises(ModelError, match=cause):
        prepare(1, str(path), None, tmp_path)
