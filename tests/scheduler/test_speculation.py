"""When speculation runs, pauses and stands aside. The pretend worker is right where a test says."""

from itertools import pairwise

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


def test_a_costly_draft_model_gets_fewer_draft_tokens():
    def furthest(cost):
        sim = Simulator(right=lambda _, position: position % 5, cost=cost)
        return max(
            n
            for s in sim.add(sequence_request("a", [1], 200)).run().steps
            for n in s.max_drafts.values()
        )

    assert furthest(0) == 7 and furthest(0.4) <= 3
