"""The disk tier's gate and writer, with a pretend worker and a pretend disk."""

import pytest

from minivllm.errors import not_finite
from minivllm.scheduler.disk import writer
from minivllm.wire import messages as m
from tests.support.simulator import (
    BLOCK_BYTES,
    Simulator,
    assert_no_block_is_held,
    expected_tokens,
    sequence_request,
)
from tests.support.sliding import recurrent, window

PROMPT = list(range(1, 42))  # 10 full blocks
GROUPS = [(), [window(2, 30)], [recurrent(30)], [window(3, 30), recurrent(30)]]


def files_after(*requests, **options):
    files = {}
    Simulator(files=files, **options).add(*requests).run()
    return files


def cached(sim, *requests):
    sim.add(*requests).run()
    for each in requests:
        assert sim.outputs[each.id] == expected_tokens(each)
    assert_no_block_is_held(sim.cache)
    return [sim.cached[each.id] for each in requests]


def until_loading(sim):
    while not any(isinstance(each, m.DiskLoad) for each in sim.disk.pending):
        sim.finish_disk_work()
        sim.schedule()


@pytest.mark.parametrize("sliding", GROUPS)
@pytest.mark.parametrize("max_idle", [None, 0])
def test_the_next_turn_goes_on_from_the_end_of_the_reply(sliding, max_idle):
    first = sequence_request("a", PROMPT, 12)
    files = files_after(first, sliding=sliding)
    sim = Simulator(files=files, sliding=sliding, max_idle=max_idle)
    assert cached(sim, sequence_request("b", [*PROMPT, *expected_tokens(first), 7])) == [52]
    assert sim.tracker.disk_stats.hit_tokens == 52


def test_sequences_with_one_prefix_read_it_once():
    sim = Simulator(files=files_after(sequence_request("a", PROMPT)))
    assert cached(sim, *(sequence_request(name, PROMPT) for name in "bcd")) == [40] * 3
    assert sim.tracker.disk_stats.read_bytes == 10 * BLOCK_BYTES


def test_a_damaged_checkpoint_falls_back_on_an_earlier_one():
    files = files_after(sequence_request("a", PROMPT, 1), sliding=[recurrent(30)])
    files[[name for name in files if name[1][0]][-1]] = None
    sim = Simulator(files=files, sliding=[recurrent(30)])
    assert cached(sim, sequence_request("b", PROMPT)) == [36]


def test_a_slow_read_stops_reading_but_not_for_good():
    prompts = [[token] * 41 for token in range(1, 20)]
    earlier = [sequence_request(str(each[0]), each) for each in prompts]
    sim = Simulator(files=files_after(*earlier, blocks=256))
    sim.disk.load_seconds = 10
    assert cached(sim, sequence_request("slow", prompts[0]), sequence_request("new", PROMPT))[0]
    sim.disk.load_seconds = 0
    hits = [cached(sim, sequence_request(str(each[0]), each))[0] for each in prompts[1:]]
    assert hits[:3] == [0] * 3 and hits[-3:] == [40] * 3


def test_a_load_holds_up_no_other_sequence_and_outlives_an_abort():
    sim = Simulator(files=files_after(sequence_request("a", PROMPT)), max_idle=2)
    until_loading(sim.add(sequence_request("b", PROMPT)))
    sim.add(short := sequence_request("c", [9], 3))
    for _ in range(3):
        sim.schedule()
        sim.finish_step()
    assert sim.outputs == {"c": expected_tokens(short)}
    sim.abort("b")
    assert_no_block_is_held(sim.run().cache)


def test_a_prefix_that_the_disk_has_lost_is_written_again_from_memory():
    sim = Simulator(files=(files := {}))
    cached(sim, sequence_request("a", PROMPT))
    before = dict(files)
    files.clear()
    assert cached(sim, sequence_request("b", PROMPT)) == [40] and files == before


def test_batches_are_bounded_and_leave_a_prefix_to_outlive_its_end(monkeypatch):
    monkeypatch.setattr(writer, "BATCH_BYTES", 3 * BLOCK_BYTES)
    sim = Simulator(files={}, tokens=64).add(sequence_request("a", PROMPT, 1))
    pinned = []
    while sim.disk.pending or sim.sent:
        sim.finish_step()
        sim.finish_disk_work()
        sim.schedule()
        pinned += [len(sim.pool.ref_counts)] * ("a" in sim.released)
    assert max(pinned) == 3 and len(sim.disk.files) == 10
    sim.disk.files.clear()
    sim.pool.evict()
    assert cached(sim, sequence_request("b", PROMPT)) == [36]


@pytest.mark.parametrize("sliding", GROUPS)
def test_blocks_that_a_nan_may_have_spoiled_are_not_read_while_they_wait_for_removal(sliding):
    files = files_after(sequence_request("a", PROMPT, 1), sliding=sliding)
    sim = Simulator(files=files, sliding=sliding).add(sequence_request("b", PROMPT))
    while not sim.sent:
        sim.finish_disk_work()
        sim.schedule()
    sim.worker.run = lambda step, run=sim.worker.run: with_nan(run(step), "b")
    while sim.sent:
        sim.finish_step()
    sim.add(sequence_request("c", PROMPT)).schedule()
    sim.disk.pending[:] = [each for each in sim.disk.pending if not isinstance(each, m.DiskStore)]
    sim.run()
    assert (sim.cached["b"], sim.cached["c"]) == (40, 0)


def with_nan(output, sequence_id):
    output.failed[sequence_id] = m.RequestFailed.from_error(sequence_id, not_finite())
    return output
