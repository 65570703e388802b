"""Phases from invented messages, at known times."""

from minivllm.tracing import tracer
from minivllm.tracing.tracer import RequestTracer
from minivllm.wire import messages as m

A, B, JOB = "worker-0.1", "worker-1.1", "req-a/0"
HOW = m.Sampling(0, 0, 1, 0)
TASK = m.TokenizedRequest(
    "req-a", m.SequenceRequest("", 1, [], 0, HOW, [], []), [([1] * 50, 9, None)], 1, trace="t"
)
NEW = m.NewSequence(JOB, [], 50, HOW, True, 49, 0)
BEGIN = [
    (0, "", m.Request("req-a", ["x"], 1, 9, None, {}, trace="t")),
    (1, "", m.Admit([TASK], False)),
]
END = m.Deltas({}, [m.OutputDelta(JOB, 7, "", m.FinishInfo("length", 50, 3, 32))])


def step(number, new=False, chunk=None, others=0):
    decodes = [JOB] * (not chunk) + [f"req-b/{9 + n}" for n in range(others)]
    return m.SchedulerOutput(
        number, [], [NEW] * new, {}, decodes, [m.Prefill(JOB, *chunk)] if chunk else []
    )


def result(worker, number, seconds):
    return m.ModelRunnerOutput(worker, number, {JOB: [7]}, seconds=seconds)


def follow(messages, vantage=None, close_at=None):
    ended = []
    watcher = RequestTracer(ended.append, vantage)
    for message in messages:
        watcher.see(*message)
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
            (9.5, "", m.Outputs(tokens={JOB: [7]})),
            (9.75, "", m.Deltas({}, [m.OutputDelta(JOB, 7, "")])),
            (10, A, step(2)),
            (12, "", result(A, 2, 2)),
            (20, A, step(7, new=True, chunk=(0, 52))),
            (30, B, step(1, new=True, chunk=(0, 52))),
            (31, B, step(2)),
            (34, "", result(B, 1, 4)),
            (34, "", END),
            (35, "", result(B, 2, 1)),  # it was in flight, and must not begin another journey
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
    figures = {"cached_tokens": 32, "tokens": 18, "steps": 1, "batch_size": 4, "computing_ms": 3000}
    assert timeline.phases[3].figures() == figures
    assert (timeline.first_token_at, timeline.outcomes) == (9.75, {"length"})
    assert timeline.hops == {"scheduler": (0.5, 1), "detokenizer": (0.25, 2)}


def test_one_that_never_leaves_the_queue():
    [refused] = follow([*BEGIN, (31, "", m.RequestFailed("req-a", "", "queue_timeout", None))])
    [waiting] = follow(BEGIN, close_at=31)
    assert spans(refused)[-1] == spans(waiting)[-1] == ("queue", 1, 31, "")
    assert (refused.outcomes, waiting.outcomes) == ({"queue_timeout"}, {"unfinished"})


def test_a_tap_takes_up_what_began_before_it_and_a_stage_does_not():
    late = [(1, A, step(5)), (3, "", result(A, 5, 2)), (3, "", END)]
    [timeline] = follow(late)
    assert not timeline.whole and spans(timeline)[-1] == ("decode", 1, 3, "")
    assert follow(late, "scheduler") == []


def test_ends_that_were_missed_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(tracer, "REMEMBERED", 3)
    watcher = RequestTracer(lambda _: None)
    for number in range(20):
        watcher.see(number, "", m.Request(f"req-{number}", ["x"], 1, 9, None, {}))
    assert len(watcher.open) == len(watcher._ended) == 3
