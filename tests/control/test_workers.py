"""The scheduler stage with several pretend workers: routing, crashes, pressure and changes."""

import itertools
from collections import Counter
from unittest import mock

import pytest

from minivllm.wire import messages as m
from tests.support.simulator import expected_tokens, tokenized_request
from tests.support.world import POISON, Process, World

pytestmark = pytest.mark.usefixtures("no_logs")


def place(world, *requests):
    """The worker that each request's first choice began on."""
    world.submit(*requests)
    first_choices = [f"{each.id}/0" for each in requests]
    world.run_until(lambda: all(world.tokens[name] for name in first_choices))
    homes = {name: p.spawn.worker_id for p in world.processes.values() for name in p.model.admitted}
    return [homes[name] for name in first_choices]


def assert_whole(world, *requests):
    for name, each in world.sequence_requests.items():
        if (request := name.partition("/")[0]) in requests:
            assert world.tokens[name] == expected_tokens(each, world.models[request])


def statuses(world):
    return [worker["status"] for worker in world.stats.figures["workers"]]


def test_round_robin():
    world = World(workers=3, routing="round-robin")
    assert place(world, *(tokenized_request(str(n), [1] * 9) for n in range(6))) == [0, 1, 2] * 2


def test_least_loaded_counts_batches_and_then_tokens():
    world = World(workers=2, routing="least-loaded", max_batch_size=2)
    sizes = {"long": 30, "a": 1, "b": 1, "c": 1, "d": 1}
    world.submit(*(tokenized_request(name, [1] * size) for name, size in sizes.items()))
    world.stage.handle(world.from_tokenizer.pop(), world.now)
    world.flush()
    workers = world.cluster.current.schedulers
    assert [{s.request_id for s in (*w.running.values(), *w.waiting)} for w in workers] == [
        {"long", "d"},
        {"a", "b", "c"},
    ]


def test_memory_aware_counts_what_requests_may_yet_need():
    world = World(workers=2, routing="memory-aware")
    first, *others = place(
        world, tokenized_request("big", [1], 45), *(tokenized_request(n, [2] * 5, 2) for n in "abc")
    )
    assert others == [1 - first] * 3


def test_cache_aware_follows_a_prefix_until_that_worker_is_too_busy(monkeypatch):
    monkeypatch.setattr("minivllm.control.routing.TOKENS_PER_NEIGHBOUR", 8)
    world = World(workers=3, blocks=64, max_batch_size=8)
    homes = []
    for number in range(6):
        homes += place(world, tokenized_request(str(number), [number % 2 + 1] * 21))
        world.finish()
    assert homes == homes[:2] * 3 and homes[0] != homes[1]
    crowd = Counter(place(world, *(tokenized_request(f"c{n}", [1] * 21) for n in range(6))))
    assert crowd.most_common(1)[0][0] == homes[0] and len(crowd) == 3


def test_a_new_worker_takes_over_part_of_the_queue_most_urgent_first():
    world = World(max_batch_size=1)
    world.submit(
        tokenized_request("first", [1], 45),
        tokenized_request("low", [2], priority=m.LOW),
        tokenized_request("next", [3], 45),
    )
    world.run_until(lambda: world.started)
    world.living[0].frozen = True
    world.change("workers", count=2)
    world.run_until(lambda: len(world.started) == 2)
    assert list(world.started) == ["first/0", "next/0"] and len(world.living) == 2


def test_a_high_request_goes_to_a_worker_that_can_make_room():
    world = World(workers=2, max_batch_size=1, routing="round-robin")
    homes = place(world, tokenized_request("a", [1], 45, m.HIGH), tokenized_request("b", [2], 45))
    assert place(world, tokenized_request("c", [3], 5, m.HIGH)) == homes[1:]
    assert "a/0" not in world.released


def test_only_a_request_that_has_not_begun_times_out():
    world = World(max_batch_size=1, queue_timeout_s=1)
    world.submit(tokenized_request("begun", [1], 20, n=2), tokenized_request("queued", [2]))
    world.run_until(lambda: world.started)
    world.living[0].frozen = True
    world.finish()
    assert {name: error.status for name, error in world.errors.items()} == {"queued": 408}
    assert_whole(world, "begun")


def queue_behind_a_long_step(world):
    """The step never returns, but the worker's count of progress rises for 40 s."""
    world.submit(tokenized_request("long", [1], 20), tokenized_request("queued", [2]))
    world.run_until(lambda: world.started)
    [worker] = world.living
    worker.handle = lambda *_: None
    for _ in range(40):
        worker.progress += 1
        world.wait(1)


def test_by_default_the_queues_time_counts_from_the_last_progress():
    world = World(max_batch_size=1)
    queue_behind_a_long_step(world)
    assert not (world.errors or world.stats.queue_limited)
    since = world.now
    world.cluster.detect_freezes = False
    world.run_until(lambda: world.errors)
    assert world.errors["queued"].code == "queue_timeout" and 28 < world.now - since < 31


def test_a_slow_restart_times_no_request_out():
    world = World()
    with mock.patch.object(Process, "load"):
        world.kill(world.living[0], "the test")
        world.submit(tokenized_request("queued", [2]))
        world.wait(60)
    world.finish()
    assert_whole(world, "queued")


def test_steps_that_return_are_progress():
    world = World(max_batch_size=1)
    world.submit(tokenized_request("long", [1], 45), tokenized_request("queued", [2]))
    [worker] = world.living
    while len(world.released) < 2:
        steps = worker.progress
        world.run_until(lambda steps=steps: worker.progress > steps or len(world.released) == 2)
        world._pass(1, [worker])
    assert world.started["queued/0"][0] - world.started["long/0"][0] > 30
    assert_whole(world, "long", "queued")


@pytest.mark.parametrize("live", [False, True])
def test_a_queue_limit_that_the_operator_set_holds_despite_progress(live):
    world = World(max_batch_size=1, **{} if live else {"queue_timeout_s": 30})
    if live:
        world.change("config", queue_timeout_s=30)
    queue_behind_a_long_step(world)
    assert world.errors["queued"].status == 408 and world.stats.queue_limited


@pytest.mark.parametrize("heart", ["stops", "beats on"])
def test_a_frozen_worker_is_cut_off_within_five_seconds_and_killed_before_it_is_replaced(heart):
    world = World()
    place(world, tokenized_request("a", [1], 40))
    [worker] = world.living
    since = world.now
    worker.frozen = heart == "stops"
    worker.handle = lambda *_: None
    world.run_until(lambda: worker.dead)
    assert 3 < world.now - since <= 5
    assert (world.stats.serving, statuses(world), world.living) == (False, ["frozen"], [])
    world.finish()
    assert_whole(world, "a")


def test_a_long_step_and_a_pause_of_the_whole_machine_are_no_freeze():
    world = World()
    place(world, tokenized_request("a", [1], 40))
    [worker] = world.living
    worker.handle = lambda *_: None
    for _ in range(60):
        worker.progress += 1
        world.wait(1)
    world.now += 3600
    world.flush()
    assert world.living == [worker]


def test_restarts_back_off_clients_get_an_error_and_a_recovered_worker_rejoins():
    world = World()
    place(world, tokenized_request("a", [1], 40))
    world.can_load = False
    world.kill(world.living[0])
    world.finish()
    assert (world.errors["a"].code, len(world.spawned_at)) == ("no_worker", 4)
    world.wait(130)
    gaps = [after - before for before, after in itertools.pairwise(world.spawned_at[1:])]
    assert gaps == pytest.approx([0.5, 1, 2, 4, 8, 16, 30, 30, 30], abs=0.6)
    world.can_load = True
    world.run_until(lambda: world.stats.serving)
    place(world, tokenized_request("b", [2]))


def test_a_worker_that_never_finishes_loading_is_no_hang():
    world = World(load_timeout_s=20)
    place(world, tokenized_request("a", [1], 40))
    world.kill(world.living[0])
    world.run_until(lambda: world.living)
    world.living[0].frozen = True
    world.finish()
    assert world.errors["a"].code == "no_worker"
    world.run_until(lambda: world.stats.serving)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("by", ["its prompt", "its grammar"])
def test_a_request_that_keeps_killing_workers_fails_alone(workers, by):
    world = World(workers=workers)
    killer = tokenized_request("killer", [1] * 20 + [POISON], n=2)
    if by == "its grammar":
        killer = tokenized_request("killer", [1])
        killer.grammar = m.Grammar("deadly", "")
    world.submit(
        tokenized_request("a", [2], 30),
        killer,
        tokenized_request("b", [3], 30),
        tokenized_request("c", [4], 30),
    )
    world.finish()
    assert {name: error.code for name, error in world.errors.items()} == {
        "killer": "request_failed"
    }
    assert_whole(world, "a", "b", "c")


def test_a_request_that_gets_further_outlives_any_number_of_workers():
    world = World()
    world.submit(tokenized_request("a", [1], 45))
    for count in range(1, 40, 3):
        world.run_until(lambda count=count: len(world.tokens["a/0"]) >= count and world.living)
        world.kill(world.living[0])
    world.finish()
    assert_whole(world, "a")


def test_under_pressure_batches_shrink_and_the_cache_goes_back_and_then_they_recover():
    world = World(max_batch_size=8)
    place(world, tokenized_request("a", [1] * 20))
    [worker] = world.living
    [scheduler] = world.cluster.current.schedulers
    world.finish()
    worker.spare = 0
    world.wait(5)
    assert scheduler.limits.max_num_seqs == 1 and not (
        scheduler.cache.pool.idle or worker.model.pool
    )
    place(world, tokenized_request("b", [1] * 20, n=3))
    worker.spare = 1 << 40
    world.wait(10)
    assert (scheduler.limits.max_num_seqs, scheduler.cache.pool.prefix_cache.max_bytes) == (8, 3200)
    assert_whole(world, "b")


def test_a_pool_on_a_gpu_ignores_the_hosts_memory_and_keeps_its_cache(monkeypatch):
    monkeypatch.setattr(Process, "pool_on_host", False)
    world = World(max_batch_size=8)
    place(world, tokenized_request("a", [1] * 20))
    world.finish()
    [replica] = world.cluster.replicas()
    world.living[0].spare = 0
    world.wait(2)
    assert replica.pressure.level == 0
    replica.pressure.shortage_at = world.now
    world.flush()
    limits = replica.scheduler.limits
    assert (limits.max_num_seqs, limits.batch_tokens) == (8, 8) and replica.pool.idle
    assert world.change("workers", count=2).content == {"count": 2}


def test_a_swap_lets_old_requests_finish_and_starts_the_statistics_afresh():
    world = World(max_batch_size=1)
    world.submit(tokenized_request("old", [1] * 9, 30, n=6))
    asked = world.admin("model", model="second")
    world.run_until(lambda: world.model.name == "second")
    assert len(world.released) < 6
    world.submit(tokenized_request("new", [1] * 9))
    world.finish()
    assert world.answers[asked].content == {"model": "second", "previous": "first"}
    assert world.started["old/1"][1] == 8 and world.started["new/0"][1] == 0
    assert world.stats.figures["cache"]["hit_rate"] == 0
    assert [each.spawn.manifest.name for each in world.living] == ["second"]
    assert_whole(world, "old", "new")


def test_after_a_swap_on_a_gpu_the_pool_and_the_context_grow_and_streams_go_on(monkeypatch):
    monkeypatch.setattr(Process, "pool_on_host", False)
    monkeypatch.setattr(Process, "context", 40)
    world = World(workers=2)
    before = [each.blocks for each in world.living]
    world.submit(tokenized_request("old", [1] * 9, 10))
    asked = world.admin("model", model="second")
    world.run_until(lambda: world.model.name == "second")
    world.submit(tokenized_request("new", [1] * 9, 30))
    world.finish()
    assert world.answers[asked].content["model"] == "second"
    assert [each.blocks for each in world.living] == [2 * blocks for blocks in before]
    assert world.switches[""].max_model_len == 48
    assert_whole(world, "old", "new")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("missing", "no such model"),
        ("unloadable", "was killed"),
        ("untokenizable", "no tokenizer"),
        ("huge", "MB are available"),
    ],
)
def test_a_failed_swap_changes_nothing_and_says_why(model, cause):
    world = World(workers=2)
    before = world.living
    assert cause in world.change("model", model=model).message
    assert (world.living, world.model.name, statuses(world)) == (before, "first", ["ready"] * 2)


def test_a_failed_resize_changes_nothing():
    world = World()
    before = world.living
    world.can_load = False
    assert isinstance(world.change("workers", count=3), m.RequestFailed)
    assert (world.living, statuses(world)) == (before, ["ready"])


def test_a_snapshot_has_every_workers_blocks_and_gives_them_to_each():
    world = World(workers=2, routing="round-robin")
    prompts = [[1] * 9, [2] * 9]
    place(world, tokenized_request("a", prompts[0], 1), tokenized_request("b", prompts[1], 1))
    assert world.change("save", name="x").content["tokens"] == 16
    world.change("model", model="first")
    assert world.change("load", name="x").content["tokens"] == 16
    place(world, *(tokenized_request(str(n), prompts[n // 2]) for n in range(4)))
    world.finish()
    assert [world.started[f"{n}/0"][1] for n in range(4)] == [8] * 4
    assert_whole(world, *"0123")


def test_only_workers_on_one_node_share_cores():
    world = World(workers=3, nodes=[("a", "alike"), ("b", "alike"), ("a", "alike")])
    world.wait(1)
    assert [process.neighbours for process in world.living] == [2, 1, 2]


def test_a_node_that_computes_in_another_way_takes_over_no_stream():
    world = World(nodes=[("a", "wide vectors"), ("b", "narrow vectors"), ("c", "wide vectors")])
    place(world, tokenized_request("r", [1] * 9, 30))
    world.kill(world.living[0])
    world.finish()
    assert_whole(world, "r")
    assert [bool(process.model.admitted) for process in world.processes.values()] == [
        True,
        False,
        True,
    ]
    assert (
        "on b computes (narrow vectors) unlike" in world.stats.figures["workers"][0]["last_error"]
    )
