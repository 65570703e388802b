from minivllm.wire.messages import Prefill
from tests.support.simulator import Simulator, expected_tokens, sequence_request


def waiting_for_more(**settings):
    sim = Simulator(window=0.05, **settings)
    sim.scheduler.more_follow = True
    return sim


def prefilled(step):
    return [chunk.id for chunk in step.prefills]


def test_requests_within_the_window_share_a_batch():
    sim = waiting_for_more()
    for name, sim.now in (("a", 0), ("b", 0.02), ("c", 0.049)):
        sim.add(sequence_request(name, [1, 2])).schedule()
    assert not sim.steps
    sim.now = 0.05
    sim.schedule()
    assert prefilled(sim.steps[0]) == ["a", "b", "c"]


def test_a_lone_request_does_not_wait():
    sim = Simulator(window=0.05).add(sequence_request("a", [1]))
    sim.schedule()
    assert prefilled(sim.steps[0]) == ["a"]


def test_a_full_batch_does_not_wait():
    by_size = waiting_for_more(size=2).add(
        sequence_request("a", [1]), sequence_request("b", [2]), sequence_request("c", [3])
    )
    by_tokens = waiting_for_more(tokens=4).add(sequence_request("a", [1, 2, 3, 4]))
    assert prefilled(by_size.run().steps[0]) == ["a", "b"]
    assert prefilled(by_tokens.run().steps[0]) == ["a"]


def test_a_latecomer_joins_the_next_step_after_decodes_and_a_long_prompt_shares():
    sim = Simulator(tokens=5, depth=1, window=0.05).add(sequence_request("old", [1], 50))
    sim.schedule()
    sim.finish_step()
    sim.scheduler.more_follow = True
    sim.add(sequence_request("long", range(1, 11)), sequence_request("short", [7, 7])).run()
    assert [(step.decodes, step.prefills) for step in sim.steps[1:6]] == [
        (["old"], [Prefill("short", 0, 2), Prefill("long", 0, 2)]),
        (["old", "short"], [Prefill("long", 2, 3)]),
        (["old", "short"], [Prefill("long", 5, 3)]),
        (["old", "short"], [Prefill("long", 8, 2)]),
        (["old", "long", "short"], []),
    ]


def test_the_next_step_is_scheduled_while_one_runs():
    sim = Simulator().add(sequence_request("a", [1, 2, 3]))
    sim.schedule()
    assert [(prefilled(step), step.decodes) for step in sim.sent] == [(["a"], []), ([], ["a"])]


def test_no_step_is_scheduled_past_max_tokens():
    assert len(Simulator().add(sequence_request("a", [1, 2, 3], 5)).run().steps) == 5


def test_a_request_aborted_in_the_queue_never_starts():
    sim = Simulator(size=1).add(sequence_request("a", [1]), sequence_request("b", [2]))
    sim.schedule()
    sim.abort("b")
    sim.run()
    assert sim.released == {"a": 1, "b": 1}
    assert list(sim.cached) == ["a"]


def test_a_full_pool_preempts_the_youngest():
    requests = [sequence_request(name, [n, n, n], 18) for n, name in enumerate("abc", 1)]
    sim = Simulator(blocks=8).add(*requests).run()
    recomputed = {name for (name, _), count in sim.worker.computed.items() if count > 1}
    assert "c" in recomputed and "a" not in recomputed
    assert sim.outputs == {each.id: expected_tokens(each) for each in requests}


def test_a_finished_requests_prompt_and_reply_are_reused():
    first = sequence_request("first", range(1, 7), 7)
    sim = Simulator().add(first).run()
    sim.add(sequence_request("next turn", [*first.prompt, *sim.outputs["first"], 9])).run()
    assert sim.cached == {"first": 0, "next turn": 12}


def test_requests_that_arrive_together_compute_their_prefix_once():
    sim = Simulator().add(*(sequence_request(str(n), [5] * 12 + [n], 1) for n in range(4))).run()
    assert sorted(sim.cached.values()) == [0, 12, 12, 12]
    assert sim.worker.computed.total() == 12 + 4


def test_a_request_waiting_for_a_prefix_goes_on_when_its_producer_leaves():
    follower = sequence_request("follower", [5] * 21)
    sim = Simulator(tokens=6, depth=1).add(sequence_request("producer", [5] * 20), follower)
    sim.schedule()
    sim.abort("producer")
    assert sim.run().outputs == {"follower": expected_tokens(follower)}


def test_eviction_takes_the_least_recently_used():
    sim = Simulator(max_idle=2)
    for name, token in enumerate([1, 2, 1, 3, 1, 2]):
        sim.add(sequence_request(str(name), [token] * 5, 1)).run()
    assert list(sim.cached.values()) == [0, 0, 4, 0, 4, 0]
    assert sim.pool.evictions == 2


def test_blocks_are_freed_only_when_their_last_step_has_returned():
    sim = Simulator().add(sequence_request("a", [1, 2, 3]))
    sim.schedule()
    sim.abort("a")
    used = [len(sim.pool.ref_counts)]
    while sim.sent:
        sim.finish_step()
        used.append(len(sim.pool.ref_counts))
    assert used == [1, 1, 0]
