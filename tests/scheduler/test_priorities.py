import pytest

from minivllm.wire.messages import HIGH, LOW, NORMAL
from tests.support.simulator import AGING, Simulator, expected_tokens, sequence_request


def tick(sim):
    sim.schedule()
    sim.finish_step()
    sim.now += 1


def test_high_then_normal_then_low_and_each_in_order():
    sim = Simulator(size=1)
    for name, priority in zip("abcdef", [LOW, NORMAL, HIGH] * 2, strict=True):
        sim.add(sequence_request(name, [1]), priority=priority)
    assert "".join(sim.run().cached) == "cfbead"


@pytest.mark.parametrize("full", [{"size": 3}, {"blocks": 12}], ids=["of slots", "of blocks"])
def test_high_requests_enter_the_next_step_of_a_full_worker_and_nothing_is_lost(full):
    sim = Simulator(**full)
    others = [sequence_request(name, [n] * 11, 9) for n, name in enumerate("abc", 1)]
    for each, priority in zip(others, (LOW, NORMAL, NORMAL), strict=True):
        sim.add(each, priority=priority)
    for _ in range(3):
        tick(sim)
    assert len(sim.scheduler.running) == 3
    high = [sequence_request("x", [7] * 7), sequence_request("y", [8] * 7)]
    scheduled = len(sim.steps)
    step = sim.add(*high, priority=HIGH).run().steps[scheduled]
    assert [chunk.id for chunk in step.prefills] == ["x", "y"] and "a" in step.forget
    assert step.decodes[:1] == ["b"]
    assert sim.outputs == {each.id: expected_tokens(each) for each in others + high}


@pytest.mark.parametrize(("running", "coming"), [(HIGH, HIGH), (LOW, NORMAL)])
def test_only_a_high_request_preempts_and_only_a_lower_one(running, coming):
    sim = Simulator(size=1).add(sequence_request("a", [1], 20), priority=running)
    tick(sim)
    assert sim.add(sequence_request("b", [2]), priority=coming).run().scheduler.preemptions == 0


def test_a_high_request_does_not_wait_for_the_window_or_for_anothers_prefix():
    sim = Simulator(window=9, tokens=8, depth=1)
    sim.scheduler.more_follow = True
    tick(sim.add(sequence_request("a", [1]), priority=HIGH))
    tick(sim.add(sequence_request("producer", [5] * 40)))
    tick(sim.add(sequence_request("b", [5] * 30), priority=HIGH))
    assert [step.prefills[0].id for step in sim.steps] == ["a", "producer", "b"]


@pytest.mark.parametrize(("flood", "victim"), [(NORMAL, LOW), (HIGH, NORMAL), (HIGH, LOW)])
def test_an_endless_flood_starves_nobody(flood, victim):
    sim = Simulator(size=1, depth=1).add(sequence_request("victim", [1], 8), priority=victim)
    while not sim.released["victim"]:
        assert sim.now < 5 * AGING
        tick(sim.add(sequence_request(str(sim.now), [2], 1), priority=flood))
        assert sim.now > AGING or "victim" not in sim.cached


def test_waiting_alone_does_not_put_others_before_a_high_request():
    sim = Simulator(size=1).add(sequence_request("old", [1]))
    sim.now = 100 * AGING
    assert list(sim.add(sequence_request("new", [2]), priority=HIGH).run().cached) == ["new", "old"]


def test_a_stream_of_short_prompts_leaves_a_long_one_half_of_each_step():
    sim = Simulator(tokens=8, depth=1).add(sequence_request("long", [1] * 40, 1))
    for number in range(10):
        tick(sim.add(*(sequence_request(f"{number}{copy}", [2] * 3, 1) for copy in "ab")))
    assert sim.released["long"] and sim.released["0a"]
