"""Keys and values at each width, against transformers with the same rounding."""

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from minivllm import LLM, SettingsError
from tests.support import tiny
from tests.support.engine import greedy, oracle, worst_error


def round_to_int8(heads):
    scales = heads.abs().amax(-1, keepdim=True) / 127
    return (heads / scales).round() * scales


ROUNDINGS = {
    "fp16": lambda heads: heads.half().float(),
    "bf16": lambda heads: heads.bfloat16().float(),
    "int8": round_to_int8,
}


def rounding_oracle(folder, kv_dtype):
    def attend(module, q, k, v, *args, **options):
        rounded = map(ROUNDINGS[kv_dtype], (k, v))
        return sdpa_attention_forward(module, q, *rounded, *args, **options)

    transformers.AttentionInterface.register(kv_dtype, attend)
    return oracle(folder, attn_implementation=kv_dtype)


@pytest.mark.parametrize("kv_dtype", ROUNDINGS)
def test_the_only_error_is_the_rounding(kv_dtype, tmp_path):
    """With one layer, both sides round nearly the same values, and so nearly always alike."""
    folder = tiny.build(tmp_path, num_hidden_layers=1)
    against_exact = worst_error(folder, oracle(folder), kv_dtype=kv_dtype)
    against_rounded = worst_error(folder, rounding_oracle(folder, kv_dtype), kv_dtype=kv_dtype)
    assert against_rounded < against_exact / 4


@pytest.mark.parametrize("kv_dtype", ["fp16", "int8"])
def test_the_bits_are_the_same_alone_in_a_crowd_and_after_a_cache_hit(kv_dtype, tiny_llama):
    prompts, params = [tiny.ids(length) for length in (200, 75, 3)], greedy(8, logprobs=2)
    llm = LLM(tiny_llama, kv_dtype=kv_dtype, max_batch_tokens=37)
    crowd, again = llm.generate(prompts, params), llm.generate(prompts, params)
    assert again[0].cached_tokens == 192
    for prompt, *others in zip(prompts, crowd, again, strict=True):
        [alone] = LLM(tiny_llama, kv_dtype=kv_dtype).generate(prompt, params)
        assert [each.logprobs for each in others] == [alone.logprobs] * 2


def test_the_default_is_16_bits_unless_the_precision_is_fp32(tiny_llama):
    def block_bytes(**settings):
        return LLM(tiny_llama, **settings)._ring.worker.ready.block_bytes

    assert block_bytes() == block_bytes(precision="int4", kv_dtype="fp32")
    assert block_bytes() == 2 * block_bytes(precision="bf16") == 2 * block_bytes(precision="int4")
    assert block_bytes(kv_dtype="int8") < block_bytes() / 3


def test_values_past_the_range_of_fp16_saturate(tmp_path):
    model = oracle(tiny.build(tmp_path))
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight *= 1e6
    model.save_pretrained(tmp_path)
    [completion] = LLM(tmp_path, kv_dtype="fp16").generate(tiny.ids(9), greedy(2, logprobs=0))
    assert all(-20 < each.logprob <= 0 for each in completion.logprobs)


def test_the_reference_backend_refuses_another_width(tiny_llama):
    with pytest.raises(SettingsError, match="only kv_dtype = fp32"):
        LLM(tiny_llama, backend="reference", kv_dtype="int8")
