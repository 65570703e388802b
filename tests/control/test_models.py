"""Several models and their adapters, in the real scheduler stage among pretend processes."""

import itertools

import pytest

from minivllm.wire import messages as m
from tests.support.simulator import expected_tokens, tokenized_request
from tests.support.world import World

pytestmark = pytest.mark.usefixtures("no_logs")
NUMBERS = itertools.count()


def ask(world, alias="", max_tokens=5, adapter=""):
    if alias not in world.served:
        assert isinstance(world.change("open", alias=alias), m.Answer)
    request = tokenized_request(f"r{next(NUMBERS)}", [1, 2, 3], max_tokens)
    request.shared.adapter = adapter
    world.submit(request, alias=alias)
    return request.id


def workers_of(world, model):
    return [each for each in world.living if each.spawn.manifest.name == model]


def assert_all_right(world):
    world.finish()
    assert not world.errors
    for name, request in world.sequence_requests.items():
        assert world.tokens[name] == expected_tokens(request, world.models[name.partition("/")[0]])


def test_a_model_loads_on_first_use_and_unloads_when_idle():
    world = World(models="a,b", keep_alive_s=10)
    assert len(world.living) == 1
    ask(world, "a")
    world.finish()
    world.wait(8)
    assert (world.stats.others["a"].serving, world.stats.others["b"].serving) == (True, False)
    world.wait(4)
    assert not workers_of(world, "a") and not world.stats.others["a"].serving
    ask(world, "a")
    assert_all_right(world)
    assert len(workers_of(world, "first")) == 1


def test_only_busy_models_share_the_cores():
    world = World(models="a")
    ask(world, "a")
    world.finish()
    world.wait(1)
    [main], [other] = workers_of(world, "first"), workers_of(world, "a")
    assert main.neighbours == 1
    ask(world, "", 40), ask(world, "a", 40)
    world.run_until(lambda: main.neighbours == other.neighbours == 2)
    assert_all_right(world)


def with_room_for(world, models):
    """A pretend model has 1 MB of weights, and its worker as much of its own."""
    workers_of(world, "first")[0].spare = (models + 1 << 20) + (1 << 10)
    world.wait(1)


def test_the_least_recently_used_model_makes_room():
    world = World(models="a,b,c", min_free_memory_mb=0)
    with_room_for(world, 2)
    for alias in "abac":
        ask(world, alias)
        world.finish()
    assert {each.spawn.manifest.name for each in world.living} == {"first", "a", "c"}
    assert_all_right(world)


def test_a_busy_model_is_waited_for_and_not_unloaded():
    world = World(models="a,b", min_free_memory_mb=0)
    with_room_for(world, 1)
    name = ask(world, "a", 40)
    world.admin("open", "b")
    world.run_until(lambda: not workers_of(world, "a"))
    assert world.released[f"{name}/0"]
    assert_all_right(world)
    assert workers_of(world, "b")


@pytest.mark.parametrize(
    ("alias", "cause"),
    [("missing", "no such model"), ("huge", "more memory"), ("unloadable", "killed")],
)
def test_a_model_that_cannot_load_harms_no_other(alias, cause):
    world = World(models=alias)
    ask(world, max_tokens=40)
    for _ in range(2):
        failure = world.change("open", alias=alias)
        assert f"the model {alias} cannot be loaded" in failure.message and cause in failure.message
    assert_all_right(world)
    assert len(world.living) == 1


def test_a_live_setting_reaches_the_models_that_inherit_it():
    world = World(models={"a": {}, "b": {"max_batch_size": 3}})
    ask(world, "a"), ask(world, "b")
    world.change("config", max_batch_size=2)
    world.wait(2)
    sizes = [each.figures["config"]["max_batch_size"] for each in world.stats.others.values()]
    assert sizes == [2, 3]


@pytest.mark.parametrize("seed", range(25))
def test_no_stream_is_lost_among_loads_unloads_and_kills(seed):
    world = World(seed, models="a,b", keep_alive_s=0.01, min_free_memory_mb=0)
    pick = world.random
    with_room_for(world, pick.choice([1, 2]))
    for _ in range(25):
        ask(world, pick.choice(["", "a", "b"]), pick.randint(1, 12))
        for _ in range(pick.randint(0, 60)):
            world.act()
        victim = pick.choice(world.living or [None])
        if pick.random() < 0.15 and victim and victim.progress:
            world.kill(victim)
    assert_all_right(world)


def offered(world, alias=""):
    return {each.name: each.digest for each in world.switches[alias].adapters}


@pytest.mark.parametrize("seed", range(10))
def test_a_replaced_adapter_stays_until_its_requests_end_even_on_a_new_worker(seed):
    world = World(seed, workers=2, adapters="sql=/old")
    assert offered(world) == {"sql": "/old"}
    for _ in range(4):
        ask(world, max_tokens=40, adapter="/old")
    world.admin("load-adapter", name="SQL", path="/new")
    world.run_until(lambda: offered(world) == {"SQL": "/new"})
    world.kill(world.living[0])
    ask(world, adapter="/new")
    assert_all_right(world)
    world.wait(2)
    assert [each.adapters for each in world.living] == [{"/new"}, {"/new"}]
    assert world.change("unload-adapter", name="sql").content == {"adapters": []}
    assert [each.adapters for each in world.living] == [set(), set()]


def test_adapters_go_through_a_swap_and_an_unload_of_their_model():
    world = World(models={"a": {"adapters": "x=/x"}}, adapters="sql=/sql", keep_alive_s=1)
    assert world.change("load-adapter", alias="a", name="y", path="/y").content["adapters"] == [
        *"xy"
    ]
    assert world.change("load-adapter", name="z", path="/unfit").code == "invalid_adapter"
    world.change("model", model="second")
    world.wait(3)
    assert not workers_of(world, "a") and offered(world) == {"sql": "/sql"}
    ask(world, adapter="/sql"), ask(world, "a", adapter="/y")
    assert_all_right(world)
