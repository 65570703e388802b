"""GGUF files against the gguf package's values, and against transformers on those values."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
import structlog
import torch
from gguf import GGMLQuantizationType as Kind

from minivllm import LLM, SamplingParams, SettingsError
from minivllm.loader.formats.gguf import tensors
from minivllm.loader.formats.gguf.blocks import CODECS
from minivllm.loader.formats.gguf.checkpoint import Checkpoint
from minivllm.loader.formats.gguf.source import GGUFSource
from minivllm.loader.prepare import prepare
from minivllm.loader.sizes import weight_bytes
from tests.support import tiny
from tests.support.engine import change, greedy, scheduler_of, worst_error
from tests.support.gguf_files import Q4_K_M, WIDE, convert, encode

SCALED = {"rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
NO_WINDOWS = {"use_sliding_window": False, "layer_types": None}
FAMILIES = {
    "gpt2": {"kind": "gpt2"},
    "llama 3": {"rope_parameters": LLAMA3},
    "llama, tied, with biases": dict.fromkeys(
        ("tie_word_embeddings", "attention_bias", "mlp_bias"), True
    ),
    "mistral": {"kind": "mistral", "sliding_window": None},
    "qwen2": {"kind": "qwen2", **NO_WINDOWS},
    "qwen3": {"kind": "qwen3", **NO_WINDOWS, "rope_parameters": SCALED | {"rope_type": "yarn"}},
    "phi": {"kind": "phi"},
    "gemma 3": {
        "kind": "gemma3_text",
        "num_hidden_layers": 7,
        "layer_types": None,
        "query_pre_attn_scalar": 10,
    },
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("wide"), deviation=0.05, **WIDE)


@pytest.fixture(scope="module")
def q4_k_m(wide):
    """The file, and the model with its values."""
    return wide.parent / "q4_k_m.gguf", convert(wide, wide.parent / "q4_k_m.gguf", Q4_K_M)


@pytest.mark.parametrize("kind", [*CODECS, Kind.F16, Kind.BF16, Kind.F32], ids=lambda k: k.name)
def test_no_value_changes(kind, monkeypatch):
    monkeypatch.setattr(tensors, "CHUNK", 1000)
    rows = encode(np.random.default_rng(0).normal(0, 0.1, (37, 512)).astype(np.float32), kind)
    if kind in CODECS:
        floats = tensors.to_codes(kind, rows, torch.float16).floats()
    else:
        floats = tensors.to_floats(kind, rows).float()
    assert torch.equal(floats, torch.from_numpy(gguf.dequantize(rows, kind)))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(family, tmp_path):
    reference = convert(tiny.build(tmp_path, **FAMILIES[family]), tmp_path / "model.gguf")
    assert worst_error(tmp_path / "model.gguf", reference, backend="reference") < 0.002


@pytest.mark.parametrize("kind", ["llama", "phi"])
def test_fused_queries_keys_and_values(kind, tmp_path):
    folder = tiny.build(tmp_path, kind, num_hidden_layers=1, attention_bias=True)
    convert(folder, path := tmp_path / "model.gguf")
    apart = Checkpoint([path]).tensors
    changes = {}
    for end in ("weight", "bias"):
        names = [f"blk.0.attn_{which}.{end}" for which in "qkv"]
        rows = np.concatenate([apart[name].read() for name in names]).view(np.float32).squeeze()
        changes |= dict.fromkeys(names) | {f"blk.0.attn_qkv.{end}": (rows, Kind.F32)}
    assert worst_error(path, convert(folder, path, tensors=changes), backend="reference") < 0.002


def test_a_mix_of_types(q4_k_m):
    """The CPU rounds activations to 8 bits, unless the weights are widened."""
    assert worst_error(*q4_k_m, backend="reference") < 0.002
    assert worst_error(*q4_k_m, precision="fp32") < 0.002
    assert 0.002 < worst_error(*q4_k_m) < 0.25


def test_types_with_no_kernel_are_held_at_8_bits_with_one_warning(wide, tmp_path, state_dir):
    reference = convert(wide, path := tmp_path / "m.gguf", {"": Kind.Q2_K, "attn_v": Kind.IQ3_S})
    assert 0.002 < worst_error(path, reference, backend="reference") < 0.1
    assert weight_bytes(prepare(1, str(path), None, state_dir), "auto") > 2.5 * path.stat().st_size
    structlog.reset_defaults()
    with structlog.testing.capture_logs() as logs:
        GGUFSource([str(path)], "auto", "auto").table("lm_head.weight", tiny.VOCAB_SIZE, 256)
    assert [entry["types"] for entry in logs] == [["IQ3_S", "Q2_K"]]


def test_a_split_file_by_any_part_and_a_file_with_no_suffix(wide, q4_k_m, tmp_path):
    def reply(path):
        return LLM(path).generate("My dog", greedy(8, logprobs=1))[0].logprobs

    convert(wide, tmp_path / "m.gguf", Q4_K_M, split_max_tensors=8, small_first_shard=True)
    (tmp_path / "sha256-0123").symlink_to(q4_k_m[0])
    names = ("m-00001-of-00004.gguf", "m-00003-of-00004.gguf", "sha256-0123")
    assert [reply(tmp_path / name) for name in names] == [reply(q4_k_m[0])] * 3


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"precision": "int8"}, r"is quantized \(Q4_K\), and precision = int8 would round it"),
        ({"arithmetic": "int16"}, "cannot have arithmetic = int16"),
    ],
)
def test_a_setting_that_quantized_weights_cannot_have(q4_k_m, setting, message):
    with pytest.raises(SettingsError, match=message):
        LLM(q4_k_m[0], **setting)


@pytest.mark.parametrize("precision", ["auto", "bf16", "int4"])
def test_floats_give_the_same_answer_as_from_safetensors(precision, tmp_path):
    folder = tiny.build(tmp_path, dtype=torch.float16, rms_norm_eps=2**-20)
    convert(folder, tmp_path / "m.gguf", {"": Kind.F16})
    both = [LLM(m, precision=precision, backend="reference") for m in (folder, tmp_path / "m.gguf")]
    first, second = (llm.generate("My dog likes", greedy(8, logprobs=3, seed=0)) for llm in both)
    assert first == second


def test_sizes_and_precision(q4_k_m, wide, state_dir):
    path, model = q4_k_m
    manifest = prepare(1, str(path), None, state_dir, draft=str(wide))
    draft = weight_bytes(manifest.draft, "auto")
    assert weight_bytes(manifest, "auto") - draft == pytest.approx(path.stat().st_size, rel=0.03)
    assert weight_bytes(manifest, "fp16") == pytest.approx(4 * model.num_parameters(), rel=0.01)
    sources = [GGUFSource([str(path)], precision, "auto") for precision in ("auto", "fp16")]
    found = [(source.precision_of("embed_tokens.weight"), source.quantized) for source in sources]
    assert found == [("Q4_K", True), ("fp16", False)]


def test_as_a_draft_for_safetensors(q4_k_m, tmp_path):
    path, model = q4_k_m
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    llm = LLM(tmp_path, speculation="draft", draft_model=path)
    params = greedy(30, seed=0)
    assert llm.generate("My dog", params) == LLM(tmp_path).generate("My dog", params)
    assert scheduler_of(llm).speculation.spec_stats.figures()["acceptance_rate"] > 0.6


def test_a_snapshot_loads_in_another_engine(q4_k_m):
    prompt = tiny.ids(70)
    first = LLM(q4_k_m[0])
    [expected] = first.generate([prompt], greedy(4))
    change(first, "save", name="gguf")
    second = LLM(q4_k_m[0])
    change(second, "load", name="gguf")
    [found] = second.generate([prompt], greedy(4))
    assert (found.token_ids, found.cached_tokens) == (expected.token_ids, 64)


@pytest.mark.parametrize("bos", ["{{ bos_token }}", "<s>", ""])
def test_the_template_with_one_bos_the_defaults_and_a_schema(bos, tiny_llama, tmp_path):
    metadata = {
        "tokenizer.chat_template": bos + "{{ messages[0].content }} likes{{ eos_token }}",
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
        "llama.pooling_type": int(gguf.PoolingType.LAST),
    }
    convert(tiny_llama, path := tmp_path / "m.gguf", metadata=metadata)
    manifest = prepare(1, str(path), None, tmp_path)
    assert [manifest.sampling[name] for name in ("temperature", "top_k", "top_p")] == [0.7, 20, 1]
    assert manifest.pooling == ["lasttoken"]
    assert manifest.missing_tokens == list(range(len(tiny.tokenizer()), tiny.VOCAB_SIZE))
    schema = {"name": "reply", "schema": {"enum": ["My dog"]}}
    params = SamplingParams(response_format={"type": "json_schema", "json_schema": schema})
    [reply] = LLM(path, backend="reference").chat([{"role": "user", "content": "dog"}], params)
    assert (reply.text, reply.finish_reason, reply.prompt_tokens) == ('"My dog"', "stop", 4)


def test_describing_a_file_does_not_import_torch(q4_k_m, tmp_path):
    code = (
        "import pathlib, sys; from minivllm.loader.prepare import prepare;"
        "prepare(1, sys.argv[1], None, pathlib.Path(sys.argv[2])); "
        "sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, q4_k_m[0], tmp_path], check=True)
