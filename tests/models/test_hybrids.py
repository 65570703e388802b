"""Tiny random hybrids against transformers, over prompts of several blocks in odd chunks."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from minivllm import LLM, ModelError
from minivllm.loader.prepare import prepare
from tests.support import tiny
from tests.support.engine import EXACT, mean_error, oracle, worst_error
from tests.support.quantized_checkpoints import put_in

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
VARIANTS = {
    "qwen3.5, tied, with biases and yarn": {
        "kind": "qwen3_5_text",
        "tie_word_embeddings": True,
        "attention_bias": True,
        "linear_num_value_heads": 2,
        "rope_parameters": YARN | {"rope_theta": 5000.0},
    },
    "qwen3-next with a dense layer": {
        "kind": "qwen3_next",
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
    },
    "lfm2 with biases": {
        "kind": "lfm2",
        "conv_bias": True,
        "conv_L_cache": 5,
        "block_auto_adjust_ff_dim": False,
    },
    "granite with rope and biases, and no experts": {
        "kind": "granitemoehybrid",
        "position_embedding_type": "rope",
        "mamba_n_groups": 1,
        "mamba_conv_bias": False,
        "mamba_proj_bias": True,
        "attention_bias": True,
        **NO_EXPERTS,
    },
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Return a family's checkpoint, and transformers' model of it."""

    @functools.cache
    def build(kind, dtype=torch.float32, deviation=0.25):
        folder = tiny.build(tmp_path_factory.mktemp(kind), kind, dtype, deviation=deviation)
        return folder, oracle(folder)

    return build


@pytest.mark.parametrize("kind", tiny.HYBRIDS)
def test_logprobs_match_on_every_backend(kind, built):
    assert worst_error(*built(kind), **EXACT) < 0.002
    assert worst_error(*built(kind), backend="reference") < 0.002


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_the_config(variant, tmp_path):
    reference = oracle(tiny.build(tmp_path, **VARIANTS[variant]))
    assert worst_error(tmp_path, reference, **EXACT) < 0.002


@pytest.mark.parametrize("kind", tiny.HYBRIDS)
def test_the_defaults_for_16_bit_weights_are_close(kind, built):
    assert mean_error(*built(kind, torch.bfloat16)) < 0.02


@pytest.mark.parametrize(
    ("kind", "limit"), [("qwen3_next", 0.3), ("lfm2", 0.04), ("granitemoehybrid", 0.01)]
)
def test_other_precisions_are_close(kind, limit, built):
    """A random delta net magnifies errors, since it normalizes results that are nearly 0."""
    model = built(kind, deviation=0.1)
    errors = [mean_error(*model, precision=each) for each in ("fp16", "int8", "int4")]
    assert (
        errors[0] < max(0.02, limit / 10)
        and errors[1] < limit
        and errors[1] < errors[2] < 5 * limit
    )


@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoehybrid"])
def test_the_tiny_checkpoints_remember_several_blocks(kind, tmp_path):
    """Else the tests above would pass with a state that is lost between blocks."""
    model = oracle(tiny.build(tmp_path, kind))
    for layer in model.model.layers:
        if attention := getattr(layer, "self_attn", None):
            attention.o_proj.weight.data.zero_()
    prompts = torch.tensor([tiny.ids(30, seed) + tiny.ids(100, 2) for seed in (0, 1)])
    first, second = model(prompts).logits[:, -1].log_softmax(-1)
    assert (first - second).abs().max() > 0.02


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_of_a_published_qwen(kind, built, tmp_path):
    """Its text lies beside a vision tower and a head that predicts further tokens."""
    folder, reference = built(f"{kind}_text")
    text = json.loads((folder / "config.json").read_text())
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [1, 1, 1]}
    config = {"model_type": kind, "text_config": text | {"mtp_num_hidden_layers": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    own = reference.state_dict()  # with the experts in one tensor
    tensors = {name.replace("model.", "model.language_model."): own[name] for name in own}
    for name in ("mtp.norm", "mtp.layers.0.input_layernorm", "model.visual.merger.norm"):
        tensors[f"{name}.weight"] = torch.ones(text["hidden_size"])
    save_file(tensors, tmp_path / "model.safetensors")
    tiny.tokenizer().save_pretrained(tmp_path)
    assert worst_error(tmp_path, reference, **EXACT) < 0.002


@pytest.mark.parametrize(
    ("kind", "old"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention", "mamba"]}),
        ("lfm2", {"layer_types": None, "full_attn_idxs": [1]}),
        ("qwen3_next", {"layer_types": None, "full_attention_interval": 2}),
    ],
)
def test_layer_types_in_the_keys_of_published_configs(kind, old, tmp_path, state_dir):
    tiny.edit_json(tiny.build(tmp_path, kind) / "config.json", **old)
    assert prepare(1, str(tmp_path), None, state_dir).decoder["recurrent"] == [True, False, True]


def as_fp8(weight):
    scales = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales, "dequantized": codes.float() * scales}


def as_gptq(weight):
    """8 bits, with one group for each output."""
    scales = weight.abs().amax(1, keepdim=True) / 127
    levels = (weight / scales).round()
    codes = torch.nn.functional.pad(levels + 128, (0, -weight.shape[1] % 4)).to(torch.uint8)
    return {
        "qweight": codes.view(torch.int32).t().contiguous(),
        "qzeros": torch.full((1, -(-len(weight) // 4)), 0x7F7F7F7F, dtype=torch.int32),
        "scales": scales.t().contiguous(),
        "dequantized": levels * scales,
    }


@pytest.mark.parametrize(
    ("kind", "encode", "config"),
    [
        ("qwen3_next", as_fp8, {"quant_method": "fp8"}),
        ("qwen3_5_text", as_gptq, {"quant_method": "gptq", "bits": 8, "group_size": -1}),
    ],
)
def test_codes_beside_small_projections_in_floats(kind, encode, config, tmp_path):
    large = ("in_proj_qkvz", "in_proj_qkv", "in_proj_z", "out_proj", "q_proj", "v_proj")
    tensors = {
        name.removesuffix("weight") + part: tensor
        for name, weight in load_file(tiny.build(tmp_path, kind) / "model.safetensors").items()
        if name.split(".")[-2] in large
        for part, tensor in encode(weight).items()
    }
    reference = put_in(tmp_path, tensors, config)
    assert worst_error(tmp_path, reference, backend="reference") < 0.002
    assert mean_error(tmp_path, reference) < 0.25  # from the 8-bit activations


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, "it has a time_step_limit"),
        ("granitemoehybrid", {"mamba_n_groups": 4}, "6 recurrent heads cannot share 4 key heads"),
        ("lfm2", {"conv_L_cache": 33}, "a convolution over more than 32 tokens"),
        ("qwen3_5_text", {"hidden_act": "relu"}, "the activation 'relu'"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 3}, r"conv1d.weight is \[\d+, 1, 4\]"),
    ],
)
def test_a_refusal_names_its_cause(kind, change, cause, tmp_path):
    tiny.edit_json(tiny.build(tmp_path, kind) / "config.json", **change)
    with pytest.raises(ModelError, match=cause):
        LLM(tmp_path, backend="reference")
