"""Callers of one priority share a worker's places."""

from collections import Counter

import pytest

from minivllm.wire.messages import HIGH
from tests.scheduler.test_priorities import tick
from tests.support.simulator import (
    Simulator,
    assert_no_block_is_held,
    expected_tokens,
    sequence_request,
)


def requests_of(caller, count, max_tokens=20):
    made = [sequence_request(f"{caller}{n}", [n % 20 + 1] * 6, max_tokens) for n in range(count)]
    for each in made:
        each.caller = each.cache_salt = caller
    return made


@pytest.mark.parametrize("flooder", ["flood", ""], ids=["named", "unnamed"])
@pytest.mark.parametrize("full", [{"size": 4}, {"blocks": 24}], ids=["of slots", "of blocks"])
def test_during_a_flood_another_key_starts_within_a_few_steps(full, flooder):
    flood, [other] = requests_of(flooder, 100), requests_of("other", 1)
    sim = Simulator(**full).add(*flood)
    for _ in range(6):
        tick(sim)
    sim.add(other)
    for _ in range(3):
        tick(sim)
    assert other.id in sim.outputs
    assert sim.run().outputs == {each.id: expected_tokens(each) for each in (*flood, other)}
    assert_no_block_is_held(sim.cache)


def test_busy_keys_get_even_shares_and_then_stop_preempting():
    sim = Simulator(size=6, blocks=256).add(*requests_of("a", 60))
    tick(sim)
    sim.add(*requests_of("b", 60), *requests_of("c", 60))
    for _ in range(100):
        tick(sim)
    assert Counter(each.caller for each in sim.scheduler.running.values()) == Counter("aabbcc")
    assert sim.scheduler.preemptions == 4


def test_a_share_does_not_count_against_a_higher_priority():
    sim = Simulator(size=4).add(*requests_of("a", 4), priority=HIGH)
    tick(sim)
    assert sim.add(*requests_of("b", 1)).run().scheduler.preemptions == 0
