"""Architectures outside the table, on transformers' layers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minivllm import LLM, ModelError, SettingsError
from tests.support import tiny
from tests.support.engine import greedy, oracle, worst_error

LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 6, "qk_nope_head_dim": 8}
CASES = {
    "gpt_neox": {"kind": "gpt_neox", "dtype": torch.float16, "shard": "100KB"},
    "soft caps and windows": {"kind": "gemma2"},
    "experts": {
        "kind": "olmoe",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "head_dim": 8,
        "hidden_size": 48,
        "intermediate_size": 80,
    },
    "values narrower than keys": LATENT
    | {"kind": "deepseek_v3", "v_head_dim": 9, "head_dim": 6, "num_key_value_heads": 6},
    "llama with relu, and a window that it ignores": {"hidden_act": "relu", "sliding_window": 9},
}


@pytest.fixture(scope="module")
def neox(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("neox"), "gpt_neox")


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_on_every_backend(case, tmp_path):
    reference = oracle(tiny.build(tmp_path, **CASES[case]), attn_implementation="eager")
    assert worst_error(tmp_path, reference) < 0.002
    assert worst_error(tmp_path, reference, backend="reference") < 0.002


def test_prefix_hits_scores_and_embeddings(neox):
    llm, reference, prompt = LLM(neox), oracle(neox), tiny.ids(70)
    cold, warm = (llm.generate(prompt, greedy(5))[0] for _ in range(2))
    assert (warm.cached_tokens, warm.token_ids) == (64, cold.token_ids)
    with torch.no_grad():
        output = reference(torch.tensor([prompt]), output_hidden_states=True)
    [scored] = llm.generate(prompt, greedy(0, echo=True, logprobs=0))
    right = output.logits[0].log_softmax(-1)[range(69), prompt[1:]].tolist()
    assert [each.logprob for each in scored.logprobs[1:]] == pytest.approx(right, abs=0.002)
    mean = output.hidden_states[-1][0].mean(0)
    assert llm.embed(prompt) == [pytest.approx((mean / mean.norm()).tolist(), abs=1e-4)]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("t5", "it is not a decoder"),
        ("mamba", "it has layers of the type|its layers do not use"),
        ("bloom", "its layers do not use transformers' AttentionInterface"),
        ("no_such_net", "transformers .* does not know it"),
    ],
)
def test_what_cannot_run_is_refused_by_name_without_its_weights(kind, cause, tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(ModelError, match=f"cannot run this '{kind}' model: ({cause})"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"kind": "data2vec-text"}, "both directions"),
        (
            {"kind": "gpt_oss", "swiglu_limit": 5.0, "hidden_size": 48, "intermediate_size": 80},
            "takes 's_aux'",
        ),
    ],
)
def test_attention_that_we_lack_is_refused(config, cause, tmp_path):
    with pytest.raises(ModelError, match=f"'{config['kind']}' model: .*{cause}"):
        LLM(tiny.build(tmp_path, **config))


def test_layers_that_mix_tokens_by_themselves_fail_the_trial(neox, monkeypatch):
    mlp = transformers.models.gpt_neox.modeling_gpt_neox.GPTNeoXMLP
    monkeypatch.setattr(mlp, "forward", lambda self, x: x.cumsum(1))
    with pytest.raises(ModelError, match="in packed steps its layers do not give"):
        LLM(neox)


def test_a_missing_tensor_is_not_made_up(tmp_path):
    weights = tiny.build(tmp_path, "gpt_neox") / "model.safetensors"
    save_file({k: v for k, v in load_file(weights).items() if "final" not in k}, weights)
    with pytest.raises(ModelError, match=r"no tensor gpt_neox\.final_layer_norm"):
        LLM(tmp_path)


def test_a_config_cannot_name_code_or_other_weights(tmp_path):
    tiny.build(tmp_path, "gpt_neox")
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_json(
        tmp_path / "config.json",
        auto_map={"AutoModelForCausalLM": "custom.Model"},
        attn_implementation="no_such_attention",
        transformers_weights="adapter_model.bin",
    )
    assert len(LLM(tmp_path).generate("dog", greedy(2))[0].token_ids) == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name, value", [("precision", "int4"), ("deterministic", True)])
def test_settings_that_cannot_hold_there_are_refused(neox, name, value):
    with pytest.raises(SettingsError, match=f"transformers' layers.* cannot have {name}"):
        LLM(neox, **{name: value})
