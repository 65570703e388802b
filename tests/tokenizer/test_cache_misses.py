"""The detokenizer says where a prompt left its caller's closest earlier one."""

import pytest
from structlog.testing import capture_logs

from minivllm import LLM
from minivllm.loader.prepare import prepare
from minivllm.tokenizer import cache_misses
from minivllm.tokenizer.cache_misses import RecentPrompts
from minivllm.tokenizer.token_bytes import TokenBytes
from minivllm.wire import messages as m
from tests.support import tiny
from tests.support.engine import greedy
from tests.support.simulator import sequence_request

BASE = tiny.ids(300)


@pytest.fixture
def explain(tiny_llama, state_dir):
    recent = RecentPrompts()
    token_bytes = TokenBytes(prepare(1, str(tiny_llama), None, state_dir).tokenizer_file)

    def explain(name, prompt, cached=0, choice=0, **fields):
        request = sequence_request(f"{name}/{choice}", prompt)
        for field, value in fields.items():
            setattr(request, field, value)
        miss = recent.explain(m.Started(request, cached), token_bytes)
        return miss and (miss.earlier_id, miss.position)

    return explain


def changed(at, token=1):
    return [*BASE[:at], token, *BASE[at + 1 :]]


def for_frontend(llm):
    sent, deliver = [], llm._ring._deliver

    def spy(receiver, message):
        sent.extend([message] * (receiver == m.FRONTEND))
        deliver(receiver, message)

    llm._ring._deliver = spy
    return sent


def test_a_clock_in_a_system_prompt_is_named(tiny_llama):
    llm = LLM(tiny_llama)
    sent = for_frontend(llm)
    for clock in ("10:31", "10:47"):
        prompt = f"{'My dog likes to play. ' * 12}It is {clock}. {'Be brief. ' * 20}"
        [reply] = llm.generate(prompt, greedy(1))
    [miss] = [each for each in sent if isinstance(each, m.CacheMiss)]
    assert miss.before.endswith(" is 10:")
    assert miss.text.startswith("47. Be") and miss.earlier_text.startswith("31. Be")
    assert 0 < miss.cached_tokens == reply.cached_tokens == miss.position // 32 * 32
    starts = [each.cached for each in sent if isinstance(each, m.Deltas) and each.started]
    assert starts == [{}, {f"{miss.id}/0": miss.cached_tokens}]


def test_the_closest_prompt_is_the_latest_with_the_longest_common_prefix(explain):
    assert explain("a", BASE) is None
    assert explain("b", changed(100), 96) == ("a", 100)
    assert explain("c", changed(0)) == ("b", 0)
    assert explain("d", changed(200), 192) == ("a", 200)
    assert explain("e", changed(200, 2), 192) == ("d", 200)
    assert explain("f", changed(299), 288) == ("a", 299)


def test_a_prompt_that_does_not_leave_is_a_miss_only_if_the_cache_lost_it(explain):
    explain("a", BASE[:128])
    assert explain("again", BASE[:128], 96) is None
    assert explain("longer", BASE[:250], 128) is None
    assert explain("shorter", BASE[:200], 192) is None
    assert explain("evicted", BASE, 32) == ("longer", 250)
    assert explain("hit a forgotten one", changed(70), 288) is None


@pytest.mark.parametrize(
    "other", [{"cache_salt": "x"}, {"instance": 2}, {"choice": 1}, {"dimensions": 4}], ids=str
)
def test_other_callers_choices_and_embeddings_are_not_compared(explain, other):
    explain("a", BASE)
    assert explain("b", changed(100), **other) is None
    assert explain("short", changed(5)[:63]) is None
    assert explain("c", changed(100)) == ("a", 100)


@pytest.mark.parametrize(("limit", "value"), [("MAX_PROMPTS", 2), ("MAX_BYTES", 2400)])
def test_the_oldest_prompts_are_forgotten(explain, monkeypatch, limit, value):
    monkeypatch.setattr(cache_misses, limit, value)
    for name, prompt in (("a", BASE), ("b", changed(9)), ("c", changed(5))):
        explain(name, prompt)
    assert explain("d", changed(200)) == ("b", 9)


def test_a_bug_in_it_fails_no_request(tiny_llama, monkeypatch):
    llm = LLM(tiny_llama)
    monkeypatch.setattr(RecentPrompts, "_closest", None)
    with capture_logs() as logs:
        assert len(llm.generate(BASE, greedy(3))[0].token_ids) == 3
    assert [entry["event"] for entry in logs] == ["cannot explain a cache miss"]
