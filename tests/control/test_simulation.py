"""Thousands of seeded schedules of arrivals, aborts, kills, freezes, swaps and resizes."""

from collections import Counter

import pytest

from minivllm.control.routing import COSTS
from minivllm.wire import messages as m
from tests.support.simulator import (
    END,
    assert_no_block_is_held,
    expected_logprobs,
    expected_tokens,
    sequence_request,
)
from tests.support.sliding import recurrent, window
from tests.support.world import FOREIGN, POISON, World

SEEDS_EACH = 250
EVENTS = 20
DISK_FIGURES = ("disk_hit_tokens", "disk_failed_reads")
pytestmark = pytest.mark.usefixtures("no_logs")


def random_request(name, pick):
    prompts = []
    for _ in range(pick.choice([1, 1, 1, 2])):
        prompt = [pick.randint(1, 2)] * pick.randint(0, 17) + pick.choices([1, 2, 3], k=2)
        if pick.random() < 0.02:
            prompt[pick.randrange(len(prompt))] = POISON
        prompts.append((prompt, pick.randint(0, 14), pick.choice([None, None, ""])))
    text = pick.choices([None, "good", "bad", "deadly"], [75, 21, 3, 1])[0]
    shared = sequence_request("", [], ends=[END] * pick.randint(0, 1), logprobs=pick.random() < 0.3)
    shared.sampling.guided = bool(text)
    shared.cache_salt = pick.choice(["", "", "salt"])
    priority = pick.choice([m.HIGH, m.NORMAL, m.NORMAL, m.LOW])
    return m.TokenizedRequest(
        name, shared, prompts, pick.choice([1, 1, 3]), text and m.Grammar(text, ""), priority
    )


class Schedule:
    def __init__(self, seed):
        self.requests = {}
        self.aborted = set()
        self.outages = 0
        groups = [window(2, 4 + seed % 11), recurrent(3 + seed % 13)]
        sliding = [[], [], groups[:1], groups[1:], groups][seed // 3 % 5]
        settings = {"workers": 1 + seed % 3, "queue_aging_s": 0.05, "disk_cache_mb": seed // 7 % 2}
        self.world = world = World(seed, 12 + seed % 30, sliding=sliding, **settings)
        events = {self.arrive: 40, self.abort: 8, self.kill: 7, self.freeze: 2, self.resize: 4}
        events |= {self.swap: 3, self.configure: 4, self.snapshot: 3, self.squeeze: 2}
        events |= {self.break_loading: 0.5, self.pause: 3, self.spoil_disk: 3}
        for event in world.random.choices(list(events), events.values(), k=EVENTS):
            event(world.random)
            for _ in range(world.random.randint(0, 12)):
                world.act()
        world.can_load = True
        for process in world.living:
            process.spare = 1 << 40
        world.finish()

    def arrive(self, pick):
        self.requests[name] = random_request(name := f"r{len(self.requests)}", pick)
        self.world.submit(self.requests[name])

    def abort(self, pick):
        for request in pick.sample(list(self.requests.values())[-4:], bool(self.requests)):
            choices = [
                at for at, _ in enumerate(request.sequence_requests()) if pick.random() < 0.8
            ]
            self.aborted |= {f"{request.id}/{at}" for at in choices}
            self.world.from_tokenizer.append(m.Abort(request.id, choices))

    def kill(self, pick):
        for process in self.some_worker(pick):
            self.world.kill(process)

    def freeze(self, pick):
        for process in self.some_worker(pick):
            process.frozen = process.loaded
            self.world.killers.append(None)

    def squeeze(self, pick):
        for process in self.some_worker(pick):
            process.spare = pick.choice([0, 1 << 40])

    def spoil_disk(self, pick):
        for process in self.some_worker(pick):
            process.disk.spoil(pick.randint(0, 4))
            process.disk.load_seconds = pick.choice([0, 1000])

    def resize(self, pick):
        self.world.admin("workers", count=pick.randint(1, 4))

    def swap(self, pick):
        models = ["first", "second", "third", "missing", "unloadable", "untokenizable", "huge"]
        self.world.admin("model", model=pick.choices(models, [3, 3, 3, 1, 1, 1, 1])[0])

    def configure(self, pick):
        values = {
            "max_batch_size": pick.randint(1, 8),
            "max_batch_tokens": pick.randint(1, 24),
            "routing": pick.choice(list(COSTS)),
            "queue_timeout_s": pick.choice([0.05, 30]),
        }
        self.world.admin("config", **dict(pick.sample(list(values.items()), 2)))

    def snapshot(self, pick):
        name = pick.choice(["a", FOREIGN])
        for action in pick.choice([["save"], ["load"], ["save", "load"]]):
            self.world.admin(action, name=name)

    def break_loading(self, _):
        self.world.can_load = False
        self.outages = 1

    def pause(self, pick):
        self.world.wait(pick.choice([0.3, 2]))

    def some_worker(self, pick):
        return pick.sample(self.world.living, bool(self.world.living))


def check_finishes(schedule):
    world = schedule.world
    assert world.released == dict.fromkeys(world.sequence_requests, 1)
    for name, each in world.sequence_requests.items():
        request_id = name.partition("/")[0]
        salt = world.models[request_id]
        cut = name in schedule.aborted or request_id in world.errors
        for found, right in (
            (world.tokens[name], expected_tokens(each, salt)),
            (world.logprobs[name], expected_logprobs(each, salt)),
        ):
            assert found == (right[: len(found)] if cut else right)


def check_errors(schedule):
    """No request fails for another's fault."""
    world = schedule.world
    for name, error in world.errors.items():
        request = schedule.requests[name]
        grammar = request.grammar and request.grammar.text
        guilty = grammar == "deadly" or any(POISON in prompt for prompt, *_ in request.prompts)
        assert {
            "queue_timeout": not any(
                each.id in world.started for each in request.sequence_requests()
            ),
            "invalid_schema": grammar == "bad",
            "no_worker": schedule.outages or world.killers.count(None) >= 3,
            "request_failed": guilty or world.killers.count(None) >= 2,
        }[error.code], (name, error)


def check_nothing_is_left(world):
    def whole():
        slots = world.cluster.current.fleet.slots
        calm = not any(p.frozen or p.inbox or p.sent or p.disk.pending for p in world.living)
        calm = calm and not world.cluster.current.storing
        return calm and all(slot.replica and not slot.replica.pressure.level for slot in slots)

    world.run_until(lambda: whole() and not world.from_executor)
    [deployment] = world.cluster.deployments.values()
    assert world.detokenizer_models == {deployment.manifest.instance} == {world.model.instance}
    assert len(world.living) == len(deployment.schedulers) == world.cluster.settings.workers
    assert not (deployment.tracker.open or deployment.tracker._unstarted or deployment.unrouted)
    assert not any(process.grammars for process in world.living)
    for scheduler in deployment.schedulers:
        waiting = scheduler.waiting
        assert not (scheduler.running or scheduler.in_flight or scheduler.grammars._entries)
        assert not (scheduler.internal.open or scheduler.internal.take_outputs())
        assert len(waiting) == waiting.tokens == waiting.max_tokens == 0
        assert not (scheduler.disk and scheduler.disk.lookups)
        assert_no_block_is_held(scheduler.cache)
        size = world.cluster.settings.max_batch_size or 4
        assert scheduler.limits.max_num_seqs == min(size, scheduler.limits.batch_tokens)


@pytest.mark.parametrize("first", range(0, 4 * SEEDS_EACH, SEEDS_EACH))
def test_every_request_ends_once_and_rightly_and_nothing_leaks(first):
    seen = Counter()
    for seed in range(first, first + SEEDS_EACH):
        try:
            schedule = Schedule(seed)
            check_finishes(schedule)
            check_errors(schedule)
            check_nothing_is_left(schedule.world)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        world = schedule.world
        seen.update(error.code for error in world.errors.values())
        seen.update(getattr(answer, "code", "changed") for answer in world.answers.values())
        contents = [getattr(answer, "content", {}) for answer in world.answers.values()]
        seen["recomputed"] += sum(each.get("recomputed_tokens", 0) for each in contents)
        seen.update({name: world.stats.figures["cache"][name] for name in DISK_FIGURES})
        seen["preempted"] += world.stats.figures["preemptions"]
    assert all(
        seen[name]
        for name in (
            *("queue_timeout", "invalid_schema", "no_worker", "request_failed", "preempted"),
            *("changed", "load_failed", "insufficient_memory", "worker_lost", "recomputed"),
            *DISK_FIGURES,
        )
    ), seen
