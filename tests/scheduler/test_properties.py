from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.simulator import (
    BLOCK,
    END,
    Simulator,
    assert_no_block_is_held,
    expected_logprobs,
    expected_tokens,
    sequence_request,
)
from tests.support.sliding import recurrent, window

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
    st.tuples(st.just("schedule")),
    st.tuples(st.just("disk"), st.integers(1, 6), st.sampled_from([0, 0, 0, 1])),
    st.tuples(st.just("finish"), st.integers(1, 6)),
)
# Each has from the fewest blocks that a worker starts with.
GROUPS = st.one_of(
    st.builds(
        lambda reach, more: window(reach, reach + 2 + more), st.integers(0, 4), st.integers(0, 9)
    ),
    st.builds(recurrent, st.integers(3, 12)),
)
ENGINES = st.builds(
    Simulator,
    blocks=st.integers(2, 24),
    size=st.integers(1, 6),
    selective=st.booleans(),
    tokens=st.integers(1, 24),
    depth=st.integers(1, 3),
    max_idle=st.sampled_from([0, 2, 25, None]),
    right=st.sampled_from([None, lambda *_: True, lambda _, position: position % 4]),
    sliding=st.lists(GROUPS, max_size=3),
    files=st.none() | st.builds(dict),
)


def drive(sim, actions):
    requests = {}
    aborted = set()
    room = sim.pool.num_blocks * BLOCK
    for kind, *arguments in actions:
        if kind == "add":
            prompt, count, ends, logprobs = arguments
            prompt = prompt[: room - 1]
            name = str(len(requests))
            requests[name] = sequence_request(
                name, prompt, min(count, room - len(prompt)), [END] * ends, logprobs
            )
            sim.add(requests[name])
        elif kind == "abort":
            aborted |= {str(arguments[0])} & requests.keys()
            sim.abort(str(arguments[0]))
        elif kind == "schedule":
            sim.schedule()
        elif kind == "disk":
            sim.disk.spoil(arguments[1])
            for _ in range(arguments[0]):
                sim.finish_disk_work()
                sim.schedule()
        else:
            for _ in range(arguments[0]):
                sim.schedule()
                sim.finish_step()
    sim.run()
    return requests, aborted


@settings(max_examples=900)
@given(ENGINES, st.lists(ACTIONS, min_size=8, max_size=50))
def test_any_arrivals_aborts_and_pool(sim, actions):
    requests, aborted = drive(sim, actions)

    assert sim.released == dict.fromkeys(requests, 1)
    for name, each in requests.items():
        tokens = sim.outputs.get(name, [])
        right = expected_tokens(each)
        assert tokens == (right[: len(tokens)] if name in aborted else right)
        logprobs = sim.logprobs.get(name, [])
        every = expected_logprobs(each)
        assert logprobs == (every[: len(logprobs)] if name in aborted else every)
        assert name in aborted or sim.read.count(name) == (each.max_tokens == 0)

    assert_no_block_is_held(sim.cache)
    limits = sim.scheduler.limits
    for step in sim.steps:
        assert len(step.decodes) + len(step.prefills) <= limits.max_num_seqs
        rows = len(step.decodes) + sum(step.max_drafts.values())
        assert rows + sum(c.length for c in step.prefills) <= limits.batch_tokens
    if not sim.scheduler.preemptions:
        assert set(sim.worker.computed.values()) <= {1}
