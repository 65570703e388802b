from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.simulator import BLOCK, END, Simulator, expected_logprobs, expected_tokens, job

# Few distinct beginnings, so that prompts often share blocks.
PROMPTS = st.builds(
    lambda stem, length, tail: ([stem] * length + tail) or [1],
    st.integers(1, 2),
    st.integers(0, 17),
    st.lists(st.integers(1, 3), max_size=6),
)
ACTIONS = st.one_of(
    st.tuples(st.just("add"), PROMPTS, st.integers(0, 20), st.booleans(), st.booleans()),
    st.tuples(st.just("abort"), st.integers(0, 12)),
    st.tuples(st.just("plan")),
    st.tuples(st.just("finish"), st.integers(1, 6)),
)
ENGINES = st.builds(
    Simulator,
    blocks=st.integers(2, 24),
    size=st.integers(1, 6),
    tokens=st.integers(1, 24),
    depth=st.integers(1, 3),
    max_idle=st.sampled_from([0, 2, None]),
    right=st.sampled_from([None, lambda *_: True, lambda _, position: position % 4]),
)


def drive(sim, actions):
    sequence_requests, aborted, room = {}, set(), sim.cache.blocks * BLOCK
    for kind, *arguments in actions:
        if kind == "add":
            prompt, count, ends, scored = arguments[0][: room - 1], *arguments[1:]
            name = str(len(sequence_requests))
            sequence_requests[name] = job(
                name, prompt, min(count, room - len(prompt)), [END] * ends, scored
            )
            sim.add(sequence_requests[name])
        elif kind == "abort":
            aborted |= {str(arguments[0])} & sequence_requests.keys()
            sim.abort(str(arguments[0]))
        elif kind == "plan":
            sim.plan()
        else:
            for _ in range(arguments[0]):
                sim.plan()
                sim.finish_step()
    sim.run()
    return sequence_requests, aborted


@settings(max_examples=600)
@given(ENGINES, st.lists(ACTIONS, min_size=8, max_size=50))
def test_any_arrivals_aborts_and_pool(sim, actions):
    sequence_requests, aborted = drive(sim, actions)

    assert sim.released == dict.fromkeys(sequence_requests, 1)
    for name, each in sequence_requests.items():
        tokens, right = sim.outputs.get(name, []), expected_tokens(each)
        assert tokens == (right[: len(tokens)] if name in aborted else right)
        logprobs, every = sim.logprobs.get(name, []), expected_logprobs(each)
        assert logprobs == (every[: len(logprobs)] if name in aborted else every)
        assert name in aborted or sim.read.count(name) == (each.max_tokens == 0)

    cache, limits = sim.cache, sim.scheduler.limits
    assert cache.used == 0 and not cache._promised
    assert sorted([*cache.unused, *cache._idle]) == list(range(cache.blocks))
    for step in sim.steps:
        assert len(step.decodes) + len(step.prefills) <= limits.batch_size
        rows = len(step.decodes) + sum(step.max_drafts.values())
        assert rows + sum(c.length for c in step.prefills) <= limits.batch_tokens
    if not sim.scheduler.preemptions:
        assert set(sim.worker.computed.values()) <= {1}
