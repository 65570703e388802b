"""Phases from invented messages, at known times."""

from minivllm.tracing import tracer
from minivllm.tracing.tracer import RequestTracer
from minivllm.wire import messages as m

A, B = "worker-0.1", "worker-1.1"
SEQUENCE = "req-a/0"
SAMPLING = m.Sampling(0, 0, 1, 0)
TOKENIZED = m.TokenizedRequest(
    "req-a", m.SequenceRequest("", 1, [], 0, SAMPLING, [], []), [([1] * 50, 9, None)], 1, trace="t"
)
NEW = m.NewSequence(SEQUENCE, [], 50, SAMPLING, True, 49, 0)
BEGIN = [
    (0, "", m.Request("req-a", ["x"], m.SamplingOptions(seed=0), trace="t")),
    (1, "", m.Admit([TOKENIZED], False)),
]
END = m.Deltas({}, [m.OutputDelta(SEQUENCE, 7, "", m.FinishInfo("length", 50, 3, 32))])


def step(number, new=False, chunk=None, others=0):
    decodes = [SEQUENCE] * (not chunk) + [f"req-b/{9 + n}" for n in range(others)]
    return m.SchedulerOutput(
        number, [], [NEW] * new, {}, decodes, [m.Prefill(SEQUENCE, *chunk)] if chunk else []
    )


def result(worker, number, seconds):
    return m.ModelRunnerOutput(worker, number, {SEQUENCE: [7]}, seconds=seconds)


def follow(messages, stage=None, close_at=None):
    ended = []
    watcher = RequestTracer(ended.append, stage)
    for message in messages:
        watcher.on_message(*message)
    if close_at:
        watcher.close(close_at)
    assert not watcher.open and not watcher._tracks
    return ended


def spans(timeline):
    return [(phase.name, phase.start, phase.end, phase.cause) for phase in timeline.phases]


def test_a_request_that_is_preempted_and_then_loses_its_worker():
    [timeline] = follow(
        [
            *BEGIN,
            (5, A, step(1, new=True, chunk=(32, 18), others=3)),
            (9, "", result(A, 1, 3)),
            (9.5, "", m.Outputs(tokens={SEQUENCE: [7]})),
            (9.75, "", m.Deltas({}, [m.OutputDelta(SEQUENCE, 7, "")])),
            (10, A, step(2)),
            (12, "", result(A, 2, 2)),
            (20, A, step(7, new=True, chunk=(0, 52))),
            (30, B, step(1, new=True, chunk=(0, 52))),
            (31, B, step(2)),
            (34, "", result(B, 1, 4)),
            (34, "", END),
            (35, "", result(B, 2, 1)),  # it was in flight, and must not begin another timeline
        ]
    )
    assert spans(timeline) == [
        ("tokenize", 0, 1, ""),
        ("queue", 1, 5, ""),
        ("batch", 5, 6, ""),
        ("prefill", 6, 9, ""),
        ("decode", 9, 12, ""),
        ("queue", 12, 20, "preempted"),
        ("batch", 20, 20, ""),
        ("queue", 20, 30, f"left {A}"),
        ("batch", 30, 30, ""),
        ("prefill", 30, 34, ""),
    ]
    attributes = {
        "cached_tokens": 32,
        "tokens": 18,
        "steps": 1,
        "batch_size": 4,
        "computing_ms": 3000,
    }
    assert timeline.phases[3].attributes() == attributes
    assert (timeline.first_token_at, timeline.outcomes) == (9.75, {"length"})
    assert timeline.hops == {"scheduler": (0.5, 1), "detokenizer": (0.25, 2)}


def test_a_request_that_never_leaves_the_queue():
    [failed] = follow([*BEGIN, (31, "", m.RequestFailed("req-a", "", "queue_timeout", None))])
    [waiting] = follow(BEGIN, close_at=31)
    assert spans(failed)[-1] == spans(waiting)[-1] == ("queue", 1, 31, "")
    assert (failed.outcomes, waiting.outcomes) == ({"queue_timeout"}, {"unfinished"})


def test_a_tap_takes_up_what_began_before_it_and_a_stage_does_not():
    late = [(1, A, step(5)), (3, "", result(A, 5, 2)), (3, "", END)]
    [timeline] = follow(late)
    assert not timeline.whole and spans(timeline)[-1] == ("decode", 1, 3, "")
    assert follow(late, "scheduler") == []


def test_ends_that_were_missed_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_REQUESTS", 3)
    watcher = RequestTracer(lambda _: None)
    for number in range(20):
        watcher.on_message(number, "", m.Request(f"req-{number}", ["x"], m.SamplingOptions(seed=0)))
    assert len(watcher.open) == len(watcher._ended) == 3
