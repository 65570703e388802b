"""Tokens that see each other, an encoder's or an image's, run in one step."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minivllm.wire import messages as m
from tests.support.simulator import (
    Simulator,
    assert_no_block_is_held,
    expected_tokens,
    sequence_request,
)

BUDGET = 8


def chunks_of(sim):
    return [chunk for step in sim.steps for chunk in step.prefills]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12))
@settings(max_examples=30)
def test_an_encoders_prompts_run_whole_and_are_not_cached(lengths):
    requests = [sequence_request(f"r{n}", [1] * length, 0) for n, length in enumerate(lengths)]
    for each in requests:
        each.whole, each.dimensions = True, 4
    sim = Simulator(tokens=BUDGET, samples=99).add(*requests).run()
    assert sorted(chunk.length for chunk in chunks_of(sim)) == sorted(lengths)
    assert all(sum(c.length for c in step.prefills) < BUDGET + max(lengths) for step in sim.steps)
    assert not sim.pool.by_hash
    assert_no_block_is_held(sim.cache)


@pytest.mark.parametrize("sliding", [[], [m.SlidingGroup("window", 2, 14, 100)]])
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(2, 14)), min_size=1, max_size=6))
@settings(max_examples=30)
def test_no_chunk_ends_inside_an_image(sliding, places):
    requests = {}
    for n, (start, length) in enumerate(places):
        each = requests[f"r{n}"] = sequence_request(f"r{n}", [n + 1] * (start + length + 2))
        each.images = [m.Image(bytes(16), start, start + length, whole=True)]
    sim = Simulator(tokens=BUDGET, sliding=sliding).add(*requests.values()).run()
    for chunk in chunks_of(sim):
        [image] = requests[chunk.id].images
        assert not image.start < chunk.start + chunk.length < image.end
    assert sim.outputs == {name: expected_tokens(each) for name, each in requests.items()}
