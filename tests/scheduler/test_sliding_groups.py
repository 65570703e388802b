"""Windows and recurrent layers: what they hold, and where a later prompt can go on."""

import pytest

from tests.support.simulator import (
    BLOCK,
    Simulator,
    assert_no_block_is_held,
    expected_tokens,
    sequence_request,
)
from tests.support.sliding import recurrent, window

KINDS = {
    "window": [window(3, 200)],
    "recurrent": [recurrent(200)],
    "both": [window(2, 200), window(5, 200), recurrent(200)],
}
SYSTEM = [5] * 41


@pytest.fixture(params=KINDS)
def sim(request):
    """Its prefix cache has room for the checkpoints that matter, but not for a grid of them."""
    return Simulator(blocks=400, max_idle=200, sliding=KINDS[request.param])


def cached(sim, prompt, max_tokens=1):
    request = sequence_request(str(len(sim.cached)), prompt, max_tokens)
    assert sim.add(request).run().outputs[request.id] == expected_tokens(request)
    return sim.cached[request.id]


def test_a_long_sequence_holds_a_few_blocks_in_its_prefill_and_fewer_in_its_reply(sim):
    sim.add(sequence_request("a", [1] * 600, 200)).schedule()
    while sim.sent:
        for group in sim.cache.sliding:
            in_flight = 2 * 32 // BLOCK if sim.sent[0].prefills else 1
            assert len(group.pool.ref_counts) <= group.reach + 1 + in_flight
        sim.finish_step()
        sim.schedule()
    assert len(sim.outputs["a"]) == 200


def test_a_chunk_stores_recurrent_state_only_at_its_end_and_at_checkpoints():
    sim = Simulator(blocks=200, tokens=128, max_idle=0, sliding=[recurrent(50)])
    cached(sim, [1] * 250)
    indices = [[index for _, index, _ in step.entries["0"]] for step in sim.steps]
    assert indices == [[31], [45, 60, 61, 62]]


def test_the_next_turn_goes_on_from_the_end_of_the_reply(sim):
    cached(sim, SYSTEM, 30)
    assert cached(sim, SYSTEM + sim.outputs["0"] + [9, 9]) == 68


@pytest.mark.parametrize(("dropped", "expected"), [(0, 40), (2, 36)])
def test_a_prompt_that_drops_the_last_few_tokens_goes_on_from_before_them(sim, dropped, expected):
    cached(sim, SYSTEM, 30)
    assert cached(sim, SYSTEM[: len(SYSTEM) - dropped] + [30] * 9) == expected


def test_an_edit_near_the_end_computes_little_again_and_the_next_one_nothing(sim):
    history = [1] * 400
    cached(sim, history + [2] * 40)
    assert cached(sim, history + [3] * 40) >= 440 - 17 * BLOCK
    assert cached(sim, history + [4] * 40) == 400


def test_where_checkpoints_are_cheap_the_first_branch_is_a_hit():
    sim = Simulator(blocks=400, max_idle=10_000, sliding=KINDS["both"])
    cached(sim, SYSTEM + [1] * 50)
    assert cached(sim, SYSTEM + [2] * 50) == 40


def test_requests_that_arrive_together_compute_what_they_share_once(sim):
    prompts = [SYSTEM + [1] * 30, SYSTEM + [2] * 30, SYSTEM + [2] * 19 + [3] * 11] * 2
    sim.add(*(sequence_request(str(n), prompt) for n, prompt in enumerate(prompts))).run()
    assert [sim.cached[str(n)] for n in range(6)] == [0, 40, 60, 68, 68, 68]


def test_one_budget_holds_all_groups_and_a_prefix_outlives_its_continuation():
    sim = Simulator(blocks=400, max_idle=30, sliding=[recurrent(50)])
    cached(sim, SYSTEM, 60)
    pools = sim.pool.prefix_cache.pools
    assert 2000 < sum(len(pool.idle) * pool.block_bytes for pool in pools) <= 3000
    assert cached(sim, SYSTEM + sim.outputs["0"]) == 40  # 10 blocks and 2 checkpoints


@pytest.mark.parametrize("group", [window(3, 5), recurrent(3)], ids=lambda group: group.kind)
def test_the_smallest_pool_runs_long_prompts_one_at_a_time_and_computes_nothing_twice(group):
    requests = [sequence_request(str(n), [n] * 90, 30) for n in range(1, 4)]
    sim = Simulator(blocks=200, sliding=[group], right=lambda _, position: position % 3)
    assert sim.add(*requests).run().outputs == {r.id: expected_tokens(r) for r in requests}
    assert not sim.scheduler.preemptions
    assert_no_block_is_held(sim.cache)


def test_windows_that_outgrow_their_pool_preempt():
    requests = [sequence_request(str(n), [n], 40) for n in range(1, 4)]
    sim = Simulator(sliding=[window(4, 7)]).add(*requests).run()
    assert sim.outputs == {each.id: expected_tokens(each) for each in requests}
    assert sim.scheduler.preemptions


def test_the_simulator_notices_a_block_that_is_freed_too_soon():
    sim = Simulator(sliding=[window(3, 20)])
    sim.cache.sliding[0].reach = 2
    with pytest.raises(AssertionError):
        cached(sim, [1] * 20, 20)
