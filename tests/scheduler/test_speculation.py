"""When speculation runs, pauses and stands aside. The pretend worker is right where a test says."""

from itertools import pairwise
from statistics import mode

import pytest

from tests.support.simulator import Simulator, expected_tokens, sequence_request


def drafting_steps(sim, name):
    return [at for at, step in enumerate(sim.steps) if name in step.max_drafts]


def test_accepted_drafts_save_steps_and_the_speedup_is_measured():
    sim = Simulator(right=lambda *_: True).add(each := sequence_request("a", [1, 2], 120)).run()
    assert sim.outputs["a"] == expected_tokens(each) and len(sim.steps) < 25
    figures = sim.tracker.spec_stats.figures()
    assert figures["acceptance_rate"] > 0.9  # an end token is not drafted
    # A pretend step takes a second, and a tenth more for each draft token.
    assert figures["speedup"] == pytest.approx(
        119 / (len(sim.steps) - 1 + figures["drafted_tokens"] / 10)
    )


def test_rejected_drafts_pause_for_longer_and_longer_and_a_probe_ends_the_pause():
    sim = Simulator(blocks=200, right=lambda _, position: position > 200)
    steps = drafting_steps(sim.add(sequence_request("a", [1], 700)).run(), "a")
    gaps = [b - a for a, b in pairwise(steps) if b - a > 4]
    assert len(gaps) >= 3 and gaps == sorted(gaps) and gaps[-1] > 3 * gaps[0]
    assert sum(at < 200 for at in steps) < 35 and len(sim.steps) < 420


def test_a_pause_holds_for_like_requests_only():
    sim = Simulator(blocks=200, right=lambda name, _: name == "unlike")
    sim.add(sequence_request("first", [1], 40)).run()
    sim.add(sequence_request("like", [2], 10)).run().add(
        sequence_request("unlike", [3] * 80, 10)
    ).run()
    assert not drafting_steps(sim, "like") and drafting_steps(sim, "unlike")
    for number in range(20):  # each is too short to outlast a pause by itself
        sim.add(sequence_request(f"later {number}", [2], 10)).run()
    assert any(drafting_steps(sim, f"later {number}") for number in range(20))


def test_a_sequence_that_does_well_goes_on_beside_a_like_one_that_fails():
    sim = Simulator(blocks=200, right=lambda name, _: name == "good").add(
        sequence_request("good", [1], 300)
    )
    for _ in range(8):
        sim.schedule()
        sim.finish_step()
    sim.add(sequence_request("bad", [2], 100)).run()
    steps = drafting_steps(sim, "good")
    assert max(b - a for a, b in pairwise(steps)) <= 4


def test_speculation_stands_aside_while_the_batch_is_full():
    sim = Simulator(blocks=200, right=lambda *_: True)
    sim.add(*(sequence_request(str(n), [n], 20 + 10 * n) for n in range(8))).run()
    rows = [
        len(s.decodes) + sum(s.max_drafts.values()) + sum(c.length for c in s.prefills)
        for s in sim.steps
    ]
    assert max(rows) == 8 and any(len(step.max_drafts) > 1 for step in sim.steps)
    assert sum(len(step.decodes) == 8 for step in sim.steps) > 15


@pytest.mark.parametrize(
    ("step_seconds", "lengths"),
    [
        (lambda drafted: 1 + drafted / 100, {7}),
        (lambda drafted: 1 + drafted / 20 + (drafted > 3), {3}),  # a second pass over the weights
        (lambda drafted: 1 + drafted / 2, {1, 2, 3}),
    ],
)
def test_the_length_of_a_draft_follows_the_measured_cost(step_seconds, lengths):
    sim = Simulator(blocks=300, right=lambda _, position: position % 5)
    sim.worker.step_seconds = step_seconds
    steps = sim.add(sequence_request("a", [1], 1000)).run().steps
    assert mode(step.max_drafts.get("a") for step in steps[-100:]) in lengths


def test_drafts_that_cost_more_than_they_save_are_paused():
    sim = Simulator(blocks=600, right=lambda _, position: position % 3)
    sim.worker.step_seconds = lambda drafted: 1 + 2 * drafted
    sim.add(sequence_request("a", [1], 2000)).run()
    assert sum(bool(step.max_drafts) for step in sim.steps[-500:]) < 25


def test_a_selective_proposer_is_never_paused_and_is_told_the_measured_costs():
    sim = Simulator(right=lambda *_: False, selective=True)
    sim.worker.step_seconds = lambda drafted: 1 + drafted**2 / 49
    steps = sim.add(sequence_request("a", [1], 60)).run().steps
    assert all(step.max_drafts == {"a": 7} for step in steps[4:40])
    assert (steps[40].draft_costs[7], steps[40].min_acceptance) == (2, 0.5)


def test_room_that_goes_unused_never_keeps_a_step_from_being_sent_ahead():
    sim = Simulator(right=lambda *_: False, selective=True)
    sim.worker._propose = lambda *_: None
    sim.add(sequence_request("a", [1], 30)).schedule()
    for _ in range(28):
        assert len(sim.sent) == 2
        sim.finish_step()
        sim.schedule()
