"""A bug that one request meets is that request's 500, and harms no other."""

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from minivllm import LLM, RequestError, SamplingParams
from minivllm.errors import internal_error
from minivllm.loader.prepare import prepare
from minivllm.settings import EngineSettings
from minivllm.tokenizer import tokenizer
from minivllm.tokenizer.chat.conventions import HERMES
from minivllm.tokenizer.deltas import DeltaWriter
from minivllm.tokenizer.detokenizer import DetokenizerStage
from minivllm.tokenizer.encoder import Encoder
from minivllm.tokenizer.incremental import IncrementalDetokenizer
from minivllm.tokenizer.parsers.reasoning import ReasoningParser
from minivllm.tokenizer.parsers.tool_calls import ToolCallParser
from minivllm.tokenizer.token_bytes import TokenBytes
from minivllm.wire import codec
from minivllm.wire import messages as m
from tests.support.engine import greedy, request, scheduler_of

FAILED = m.RequestFailed.from_error("bad", internal_error())
LOGPROBS = (-1.0, [5], [-0.5])
LETTER = 270  # a token of the tiny vocabulary


class Panic(BaseException):
    """A Rust panic, as PyO3 raises it."""


def raising(error):
    def fault(_):
        raise error

    return fault


def inject(monkeypatch, owner, name, fault, when):
    """Pass the method's result through `fault` whenever `when` holds for its arguments."""
    real = getattr(owner, name)

    def faulty(*args, **options):
        result = real(*args, **options)
        return fault(result) if when(*args) else result

    monkeypatch.setattr(owner, name, faulty)


class Harness:
    """A stage whose every message passes through the codec, as between processes."""

    def __init__(self, make_stage, loaded):
        self.deferred = []
        self.stage = make_stage(self.deferred.append)
        self.send(loaded, m.Switch("tiny", 2000))

    def send(self, *messages):
        outgoing = []
        for message in messages:
            outgoing += self.stage.handle(message, 0)
            while self.deferred:
                outgoing += self.stage.handle(codec.decode(codec.encode(self.deferred.pop()())), 0)
        return [codec.decode(codec.encode(each)) for _, each in outgoing + self.stage.flush(0)]


@pytest.fixture(scope="module")
def loaded(tiny_llama, state_dir):
    return m.ModelLoaded(prepare(1, str(tiny_llama), None, state_dir), 2000)


def tracebacks(logs):
    return [(entry["request_id"], bool(entry["exc_info"])) for entry in logs]


# The tokenizer

INPUTS = {
    "encode": lambda name, size: request(name, [5] * size, SamplingParams(seed=0)),
    "tokenize": lambda name, size: m.Tokenize(name, "a" * size, None, False),
    "detokenize": lambda name, size: m.Detokenize(name, [5] * size),
}
ENCODER_FAULTS = {
    "exception": raising(KeyError()),
    "panic": raising(Panic()),
    "lone surrogate": lambda outcome: replace(outcome, id="\ud800"),
    "past 64 bits": lambda outcome: m.Answer(outcome.id, {"count": 2**64}),
    "wrong type": lambda outcome: replace(outcome, id=None),
    "refusal that cannot be sent": raising(RequestError("\ud800")),
}


def tokenizer_harness(loaded):
    return Harness(lambda defer: tokenizer.TokenizerStage({"": EngineSettings()}, defer), loaded)


@pytest.mark.parametrize("size", [3, tokenizer.INLINE_SIZE + 1], ids=["inline", "on a thread"])
@pytest.mark.parametrize("method", INPUTS)
@pytest.mark.parametrize("fault", ENCODER_FAULTS)
def test_a_bug_in_the_tokenizer(loaded, monkeypatch, fault, method, size):
    harness = tokenizer_harness(loaded)
    before, bad, after = (INPUTS[method](name, size) for name in ("before", "bad", "after"))
    expected = harness.send(before, after)
    inject(monkeypatch, Encoder, method, ENCODER_FAULTS[fault], lambda _, given: given is bad)
    with capture_logs() as logs:
        sent = harness.send(before, bad, after)
    sent.remove(FAILED)
    assert sent == expected and tracebacks(logs) == [("bad", True)]
    assert not (harness.stage._encoding or harness.stage._to_admit)


def test_an_interrupt_is_not_a_bug(loaded, monkeypatch):
    harness = tokenizer_harness(loaded)
    inject(monkeypatch, Encoder, "tokenize", raising(KeyboardInterrupt()), lambda *_: True)
    with pytest.raises(KeyboardInterrupt):
        harness.send(INPUTS["tokenize"]("a", 1))


# The detokenizer


def started(*sequence_ids):
    """Sequences that use every part of the detokenizer, and end after three tokens."""
    sampling = m.Sampling(1, 0, 1, 0, logprobs=1)
    extras = {"echo": "", "calling": m.Calling("object", ["f"], True), "thinking": "may"}
    extras["markup"] = m.Markup(think="<think>", end_think="</think>", calls=HERMES)
    return [
        m.Started(m.SequenceRequest(each, 1, [1], 3, sampling, [], [], **extras), 0)
        for each in sequence_ids
    ]


def step(running, **more):
    tokens = {each: [LETTER] for each in running}
    return m.Outputs(logprobs={each: [LOGPROBS] for each in running}, tokens=tokens, **more)


def steps(others):
    """Two good requests run beside `others`, of which the last starts late."""
    first = ["before/0", *others[:-1], "after/0"]
    everyone = first + others[-1:]
    return [
        step(first, started=started(*first)),
        step(everyone, started=started(*others[-1:])),
        step(everyone, released=everyone),
    ]


def second_call():
    calls = iter([False, True])
    return lambda *_: next(calls, False)


@pytest.mark.parametrize(
    ("owner", "method", "fault"),
    [
        (DeltaWriter, "__init__", raising(KeyError())),
        (DeltaWriter, "echo", raising(Panic())),
        (DeltaWriter, "add_logprobs", raising(KeyError())),
        (IncrementalDetokenizer, "push", raising(KeyError())),
        (IncrementalDetokenizer, "push", raising(Panic())),
        (IncrementalDetokenizer, "push", lambda _: "\ud800"),
        (ReasoningParser, "parse", raising(KeyError())),
        (ReasoningParser, "parse", lambda _: (None, "")),
        (ToolCallParser, "parse", raising(RecursionError())),
        (ToolCallParser, "parse", lambda _: ("", [m.CallPart(2**64, "f", "")])),
    ],
)
def test_a_bug_in_the_detokenizer(loaded, monkeypatch, owner, method, fault):
    harness = Harness(DetokenizerStage, loaded)
    first, *later = harness.send(*steps([]))
    inject(monkeypatch, owner, method, fault, second_call())
    with capture_logs() as logs:
        sent = harness.send(*steps(["bad/0", "bad/1", "bad/2"]))
    assert sent == [first, FAILED, *later] and tracebacks(logs) == [("bad", True)]
    assert not (harness.stage._writers or harness.stage._failed or harness.stage._failures)


@pytest.mark.parametrize("fault", [raising(KeyError()), lambda end: replace(end, reason="?")])
def test_a_bug_as_a_sequence_ends_without_tokens(loaded, monkeypatch, no_logs, fault):
    harness = Harness(DetokenizerStage, loaded)

    def embed(*ids):
        return m.Outputs(started(*ids), read=dict.fromkeys(ids, b"1234"), released=list(ids))

    expected = harness.send(embed("before/0", "after/0"))
    inject(monkeypatch, IncrementalDetokenizer, "end", fault, second_call())
    assert harness.send(embed("before/0", "bad/0", "after/0")) == [*expected, FAILED]
    assert not (harness.stage._writers or harness.stage._failed)


def test_a_reply_that_lost_a_delta_does_not_seem_to_finish(loaded, monkeypatch, no_logs):
    harness = Harness(DetokenizerStage, loaded)
    inject(monkeypatch, IncrementalDetokenizer, "push", lambda _: "\ud800", second_call())
    whole = m.Outputs(started("bad/0"), tokens={"bad/0": [LETTER] * 3}, released=["bad/0"])
    assert harness.send(whole) == [FAILED]


def test_tokens_for_a_sequence_that_never_started(loaded, no_logs):
    harness = Harness(DetokenizerStage, loaded)
    assert harness.send(step(["bad/0"])) == [FAILED]
    assert not (harness.stage._writers or harness.stage._failed)


# The whole ring


def test_the_engine_aborts_every_choice_and_serves_the_others(tiny_llama, monkeypatch, no_logs):
    llm = LLM(tiny_llama, backend="reference")
    [expected] = llm.generate("My dog", greedy(20))
    inject(monkeypatch, Encoder, "encode", raising(Panic()), lambda _, given: given.id == "early")
    inject(monkeypatch, TokenBytes, "within", raising(Panic()), lambda _, token: token == 400)
    requests = [
        request("early", "My", greedy(5000)),
        request("late", [400], greedy(5000, n=3)),
        request("good", "My dog", greedy(20)),
    ]
    results = {each.id: result for each, result in llm._ring.gather(requests)}
    assert results["early"].status == results["late"].status == 500
    assert results["good"][0].text == expected.text
    assert not any(each.startswith("late") for each in scheduler_of(llm).running)
    detokenizer = llm._ring._stages[m.DETOKENIZER]
    assert not (detokenizer._writers or detokenizer._failed)
