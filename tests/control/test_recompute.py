"""A snapshot that was computed in another way is prefilled again, among pretend workers."""

import struct

import pytest

from minivllm.control.recompute import choose_chains
from minivllm.scheduler.cache.hashing import NO_PARENT, hash_block
from tests.support.simulator import assert_no_block_is_held, expected_tokens, tokenized_request
from tests.support.sliding import recurrent, window
from tests.support.world import FOREIGN, World

pytestmark = pytest.mark.usefixtures("no_logs")
PROMPTS = [[1] * 8 + [2] * 13, [1] * 8 + [3] * 5, [4] * 17]  # 10 full blocks, of which 2 are shared


def saved_world(blocks=32, **settings):
    """New workers with empty pools of this size, and a snapshot of `PROMPTS`."""
    world = World(**settings)
    world.submit(*(tokenized_request(f"old{n}", p, 1) for n, p in enumerate(PROMPTS)))
    world.finish()
    assert world.change("save", name=FOREIGN).content["tokens"] == 40
    world.blocks = blocks
    world.change("model", model="first")
    return world


def start_loading(world):
    name = world.admin("load", name=FOREIGN)
    world.run_until(lambda: all(each.running for each in world.cluster.current.schedulers))
    return name


def assert_clean(world):
    world.finish()
    world.wait(1)
    assert world.started.keys() == world.released.keys() == world.sequence_requests.keys()
    assert not (world.errors or world.cluster.current.unrouted)
    for name, each in world.sequence_requests.items():
        assert world.tokens[name] == expected_tokens(each, world.models[name.partition("/")[0]])
    for scheduler in world.cluster.current.schedulers:
        assert not (scheduler.running or scheduler.waiting or scheduler.internal.open)
        assert_no_block_is_held(scheduler.cache)


def test_every_worker_computes_each_block_once_and_later_prompts_hit():
    world = saved_world(workers=2, routing="round-robin")
    counts = world.change("load", name=FOREIGN).content
    assert [counts[key] for key in ("tokens", "saved_tokens", "recomputed_tokens")] == [40] * 3
    assert [sum(each.model.computed.values()) for each in world.living] == [40, 40]
    assert world.stats.figures["cache"]["queried_tokens"] == 0
    world.submit(*(tokenized_request(str(n), PROMPTS[n // 2]) for n in range(6)))
    assert_clean(world)
    assert [world.started[f"{n}/0"][1] for n in range(6)] == [20, 20, 12, 12, 16, 16]


@pytest.mark.parametrize("name", [FOREIGN, "restored"])
def test_checkpoints_come_back_where_they_were(name):
    world = World(blocks=64, sliding=[window(2, 30), recurrent(30)])
    world.submit(tokenized_request("old", PROMPTS[0], 20))
    world.finish()
    world.change("save", name=name)
    world.change("model", model="first")
    assert world.change("load", name=name).content["tokens"] == 40
    assert world.change("load", name=name).content["recomputed_tokens"] == 0
    later = [PROMPTS[0], PROMPTS[0] + world.tokens["old/0"]]
    world.submit(*(tokenized_request(str(n), prompt) for n, prompt in enumerate(later)))
    assert_clean(world)
    assert [world.started[f"{n}/0"][1] for n in range(2)] == [20, 40]


def test_a_small_pool_gets_what_fits():
    world = saved_world(blocks=6)
    counts = world.change("load", name=FOREIGN).content
    assert (counts["tokens"], counts["recomputed_tokens"]) == (24, 24)
    assert_clean(world)


def test_a_request_goes_ahead_and_each_worker_keeps_its_own_share():
    world = saved_world(workers=2, max_batch_size=1, max_batch_tokens=2, routing="round-robin")
    name = start_loading(world)
    world.submit(tokenized_request("long", [5], 30), tokenized_request("short", [6], 1))
    world.run_until(lambda: "short/0" in world.released)
    assert not world.answers[name]
    assert_clean(world)
    assert world.answers[name].content["tokens"] == 40


def test_a_lost_worker_fails_the_load_and_a_second_one_completes_it():
    world = saved_world(workers=2, max_batch_tokens=2)
    name = start_loading(world)
    world.kill(world.living[1])
    assert_clean(world)
    assert world.answers[name].code == "worker_lost"
    assert world.change("load", name=FOREIGN).content["tokens"] == 40


@pytest.mark.parametrize("name", [FOREIGN, "restored"])
def test_blocks_come_back_under_their_own_salt(name):
    def submit(name, prompt, salt):
        request = tokenized_request(name, prompt, 1)
        request.shared.cache_salt = salt
        world.submit(request)
        world.finish()
        return world.started[f"{name}/0"][1]

    world = World()
    assert [submit(f"old-{salt}", PROMPTS[0], salt) for salt in "ab"] == [0, 0]
    world.change("save", name=name)
    world.change("model", model="first")
    assert world.change("load", name=name).content["tokens"] == 40
    assert [submit(f"new-{salt}", PROMPTS[0], salt) for salt in ("a", "b", "c", "")] == [
        20,
        20,
        0,
        0,
    ]
    assert_clean(world)


def test_a_swap_waits_for_the_load():
    world = saved_world(max_batch_tokens=2)
    name = start_loading(world)
    assert world.change("model", model="second").content["model"] == "second"
    assert world.answers[name].content["tokens"] == 40
    assert_clean(world)


def test_chains_are_rebuilt_in_any_order_without_orphans_and_within_the_limits():
    def block(parent, token):
        return struct.pack("<16si", hash_block(parent) if parent else NO_PARENT, token)

    a = block(None, 1)
    b, side = block(a, 2), block(a, 9)
    c = block(b, 3)
    saved = [c, block(b"absent", 4), side, a, b]
    assert choose_chains(saved, room=9, max_blocks=9) == [[a, b, c], [a, side]]
    assert choose_chains(saved, room=9, max_blocks=2) == [[a, b], [a, side]]
    assert choose_chains(saved, room=2, max_blocks=9) == [[a, b]]
    assert choose_chains(saved, room=0, max_blocks=9) == []
