"""From a request to its sequences: ids, the model's defaults, the context rule, and aborts."""

import pytest
import transformers

from minivllm import LLM, RequestError, SamplingParams
from minivllm.loader.prepare import prepare
from minivllm.settings import EngineSettings
from minivllm.tokenizer.tokenizer import TokenizerStage
from minivllm.wire import codec
from minivllm.wire import messages as m
from tests.support import tiny
from tests.support.engine import greedy, request

LONG = "My dog " * 200  # encoded off the loop


def stage_for(model, state_dir, length=1000, max_output_tokens=None):
    deferred = []
    stage = TokenizerStage(
        {"": EngineSettings(max_output_tokens=max_output_tokens)}, deferred.append
    )
    stage.handle(m.ModelLoaded(prepare(1, str(model), None, state_dir), length), 0)
    stage.handle(deferred.pop()(), 0)
    stage.handle(m.Switch(str(model), length), 0)
    stage.flush(0)
    return stage, deferred


def submit(stage, prompt, name="a", default=None, **params):
    submitted = request(name, prompt, SamplingParams(**params))
    submitted.default_max_tokens = default
    return [message for _, message in stage.handle(submitted, 0) + stage.flush(0)]


def sequence_for(stage, prompt, **params):
    [admit] = submit(stage, prompt, **params)
    return next(admit.requests[0].sequence_requests())


@pytest.mark.parametrize("model", ["tiny", "gpt2", tiny.SMOL])
def test_ids_equal_auto_tokenizers(model, tiny_llama, state_dir):
    model = tiny_llama if model == "tiny" else model
    stage, _ = stage_for(model, state_dir)
    reference = transformers.AutoTokenizer.from_pretrained(model)
    for text in ["My dog", " My  dog\r\n", "<s>My</s><|im_start|><|endoftext|>", "12345 天气 🎉\0"]:
        assert sequence_for(stage, text).prompt == reference(text).input_ids


def test_sampling_comes_from_the_request_then_the_model_then_us(tmp_path, state_dir):
    tiny.build(
        tmp_path,
        generation={"do_sample": True, "top_k": 5, "temperature": 0.5, "repetition_penalty": 1.25},
    )
    stage, _ = stage_for(tmp_path, state_dir)
    assert sequence_for(stage, "My", seed=1).sampling == m.Sampling(
        0.5, 5, 1, 1, repetition_penalty=1.25
    )
    chosen = sequence_for(
        stage, "My", temperature=0, top_k=0, top_p=0.3, seed=0, repetition_penalty=1
    )
    assert chosen.sampling == m.Sampling(0, 0, 0.3, 0)


def test_a_model_whose_top_k_is_written_with_a_point_serves(tmp_path, state_dir):
    tiny.build(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 50.0}')
    sequence = sequence_for(stage_for(tmp_path, state_dir)[0], "My")
    assert codec.decode(codec.encode(sequence)).sampling.top_k == 50  # which refuses a float
    params = SamplingParams(max_tokens=3, ignore_eos=True)
    assert len(LLM(tmp_path, backend="reference").generate("My", params)[0].token_ids) == 3


def test_each_of_several_end_tokens_ends_the_reply(tmp_path):
    prompts = [tiny.ids(5, seed) for seed in (1, 2)]
    free = [c.token_ids for c in LLM(tiny.build(tmp_path)).generate(prompts, greedy(8))]
    ends = [tokens[3] for tokens in free]
    llm = LLM(tiny.build(tmp_path, generation={"eos_token_id": ends}))
    stopped = llm.generate(prompts, SamplingParams(max_tokens=8, temperature=0))
    assert [(c.finish_reason, c.token_ids[-1]) for c in stopped] == [("stop", e) for e in ends]
    assert [c.token_ids for c in llm.generate(prompts, greedy(8))] == free


def test_ids_that_the_tokenizer_lacks_are_never_sampled(tiny_llama):
    params = SamplingParams(max_tokens=3000, temperature=100, seed=0, ignore_eos=True)
    [completion] = LLM(tiny_llama).generate("My", params)
    assert max(completion.token_ids) == len(tiny.tokenizer()) - 1 < tiny.VOCAB_SIZE - 1


@pytest.mark.parametrize(
    ("length", "asked", "given"),
    [(99, None, 1), (99, 1, 1), (90, 10, 10), (50, None, 16), (1, 99, 99)],
)
def test_what_fits_the_context(tiny_llama, state_dir, length, asked, given):
    stage, _ = stage_for(tiny_llama, state_dir, 100)
    assert sequence_for(stage, [5] * length, max_tokens=asked, default=16).max_tokens == given


@pytest.mark.parametrize(("length", "asked"), [(99, 2), (100, None), (100, 1), (101, None)])
def test_what_does_not_is_refused_with_both_numbers(tiny_llama, state_dir, length, asked):
    [refused] = submit(stage_for(tiny_llama, state_dir, 100)[0], [5] * length, max_tokens=asked)
    assert refused.code == "context_length_exceeded"
    assert "is 100 tokens" in refused.message and f"has {length}" in refused.message


def test_a_huge_text_is_refused_without_being_encoded(tiny_llama, state_dir):
    stage, deferred = stage_for(tiny_llama, state_dir)
    submit(stage, "a" * 10**6)
    assert "has at least" in deferred.pop()().outcome.message


def test_max_output_tokens(tiny_llama):
    llm = LLM(tiny_llama, max_output_tokens=7)
    assert len(llm.generate("My", SamplingParams(ignore_eos=True))[0].token_ids) == 7
    with pytest.raises(RequestError, match="max_output_tokens of 7"):
        llm.generate("My", greedy(8))


def test_a_short_prompt_passes_a_long_one_and_says_that_more_follow(tiny_llama, state_dir):
    stage, deferred = stage_for(tiny_llama, state_dir)
    assert submit(stage, LONG, "long") == [m.Admit([], True)]
    [admit] = submit(stage, "My", "short")
    assert ([each.id for each in admit.requests], admit.more_follow) == (["short"], True)
    stage.handle(deferred.pop()(), 0)
    [(_, admit)] = stage.flush(0)
    assert ([each.id for each in admit.requests], admit.more_follow) == (["long"], False)


def test_a_request_aborted_while_it_is_encoded_goes_no_further(tiny_llama, state_dir):
    stage, deferred = stage_for(tiny_llama, state_dir)
    submit(stage, LONG)
    assert stage.handle(m.Abort("a", [0]), 0) + stage.handle(deferred.pop()(), 0) == []
    assert stage.flush(0) == [(m.SCHEDULER, m.Admit([], False))]


def test_a_request_is_encoded_for_the_model_that_it_is_bound_to(tiny_llama, state_dir):
    stage, deferred = stage_for(tiny_llama, state_dir)
    stage.handle(m.ModelLoaded(prepare(2, str(tiny_llama), None, state_dir), 1000), 0)
    stage.handle(deferred.pop()(), 0)
    for instance in (2, 1):
        bound = request(str(instance), "My")
        m.Switch("", 1000, instance=instance).bind(bound)
        stage.handle(bound, 0)
    [(_, admit)] = stage.flush(0)
    assert [each.shared.instance for each in admit.requests] == [2, 1]
