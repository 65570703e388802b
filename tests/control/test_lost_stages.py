"""Lost stages, stale messages and live changes in any order. A test's id has its seed.

SEEDS=5000 in the environment makes a longer run.
"""

import itertools
import os

import pytest

from minivllm.frontend import recovery
from minivllm.supervisor import SUPERVISED
from minivllm.wire import messages as m
from tests.support.ring import DEADLY, WORDS, Ring, write_tokenizer
from tests.support.simulator import assert_no_block_is_held, next_token

pytestmark = pytest.mark.usefixtures("no_logs")
SEEDS = range(int(os.environ.get("SEEDS", 40)))
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def tokenizer_file(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("ring") / "tokenizer.json")


def ask(ring, prompt, max_tokens=12, alias="", **fields):
    sampling = m.SamplingOptions(0, logprobs=0 if fields.get("echo") else None)
    request = m.Request(f"r{next(NUMBERS)}", [prompt], sampling, max_tokens=max_tokens, **fields)
    request.model = alias
    reply = ring.submit(request)
    loaded = ring.gateway.models.served[alias].loaded
    reply.model = loaded.model if loaded else alias
    return reply


def change(ring, action, **fields):
    return ring.submit(m.Admin(f"a{next(NUMBERS)}", action, fields))


def assert_as_if_undisturbed(reply):
    request = reply.request
    assert not reply.error, reply.error
    [prompt] = request.prompts
    whole, text = list(prompt), ""
    while len(whole) < len(prompt) + request.max_tokens and not any(map(text.count, request.stop)):
        whole.append(next_token(whole, reply.model))
        text += f" {WORDS[whole[-1]]}"
    for stop in request.stop:
        text = text.partition(stop)[0]
    scores = [None, *(next_token(whole[:end], reply.model) / 2 for end in range(1, len(whole)))]
    echo = " ".join(WORDS[token] for token in prompt) if request.echo else ""
    for choice in range(request.n):
        deltas = [delta for index, delta in reply.deltas if index == choice]
        assert [each.token for each in deltas if each.token is not None] == whole[len(prompt) :]
        assert "".join(each.text for each in deltas) == echo + text
        entries = [entry for each in deltas for entry in each.logprobs or ()]
        assert [entry.logprob for entry in entries] == (scores if request.echo else [])
        assert all(
            (echo + text + " ")[e.offset :].strip()[:1] in e.token_bytes.decode() for e in entries
        )
        assert [bool(each.finish) for each in deltas] == [False] * (len(deltas) - 1) + [True]
        assert deltas[-1].finish.completion_tokens == len(whole) - len(prompt)
    assert (reply.prompt_tokens, reply.queued) == (len(prompt), 0)


def assert_nothing_is_left(ring):
    ring.wait(3)
    scheduler = ring.cores[m.SCHEDULER]
    replicas = []
    for model in scheduler.models.values():
        assert len(model.cluster.deployments) <= 1 and not model.changes.pending
        replicas += model.cluster.replicas()
    assert sorted(each.ready.worker for each in replicas) == sorted(ring.children)
    for replica in replicas:
        assert_no_block_is_held(replica.scheduler.cache)
    assert not ring.cores[m.DETOKENIZER]._writers and not ring.gateway.models._bound


def ask_anything(ring):
    pick = ring.random
    fields = pick.choice([{}, {"n": 3}, {"echo": True}, {"stop": [f" {pick.choice(WORDS)} "]}])
    alias = pick.choice(["", "", "other"])
    if adapters := ring.gateway.models.adapters[alias]:
        fields["adapter"] = pick.choice(["", *adapters])
    prompt = [pick.randrange(3) for _ in range(pick.randint(1, 20))]
    return ask(ring, prompt, pick.randint(1, 20), alias, **fields)


def change_anything(ring, number):
    pick = ring.random
    action, fields = pick.choice(
        [
            ("model", {"model": f"swapped-{number}"}),
            ("workers", {"count": pick.randint(1, 3)}),
            ("config", {"max_batch_size": pick.randint(1, 6)}),
            ("load-adapter", {"name": "lora", "path": f"/{number}"}),
        ]
    )
    return change(ring, action, **fields)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_stream_is_lost_or_changed(seed, tokenizer_file, monkeypatch):
    # These faults come faster than the ring can mend, which would rightly look like a culprit.
    monkeypatch.setattr(recovery, "MAX_LOSSES_ON_TRIAL", 100)
    sliding = [m.SlidingGroup("recurrent", 1, 30, 100)] * (seed % 4 == 3)
    with Ring(seed, tokenizer_file, sliding, models="other", keep_alive_s=0.5) as ring:
        pick, replies, changes = ring.random, [], []
        for _ in range(pick.randint(0, 30)):
            ring.act()
        if seed % 2:
            ring.kill(pick.choice(SUPERVISED))
        ring.run_until(ring.gateway.ready.is_set)
        for number in range(30):
            event = pick.choices(["ask", "kill", "change", "leave", "worker"], [5, 3, 2, 1, 1])[0]
            if event == "ask":
                replies.append(ask_anything(ring))
            elif event == "kill":
                ring.kill(pick.choice(SUPERVISED))
            elif event == "change" and all(each.over for each in changes):
                changes.append(change_anything(ring, number))
            elif event == "leave" and replies:
                ring.leave(replies.pop(pick.randrange(len(replies))))
            elif event == "worker" and (
                busy := [w for w in ring.workers if w.process.progress > 3]
            ):
                settled = all(each.over for each in changes) and not ring.gateway.recovery.epoch
                pick.choice(busy).kill() if settled else None
            for _ in range(pick.choice([0, 3, 20, 80])):
                ring.act()
        ring.run_until(lambda: all(each.over for each in replies + changes))
        for reply in replies:
            assert_as_if_undisturbed(reply)
        assert [each.error for each in changes] == [None] * len(changes)
        ring.kill(m.SCHEDULER)
        assert_nothing_is_left(ring)
        assert_changes_hold(ring, changes)


def assert_changes_hold(ring, changes):
    asked = {"model": "first", "count": 1, "max_batch_size": 4, "path": None}
    for each in changes:
        asked |= each.request.fields
    stats = ring.gateway.stats()
    assert [each["model"] for each in stats["workers"]] == [asked["model"]] * asked["count"]
    assert stats["config"]["max_batch_size"] == asked["max_batch_size"]
    assert {name: each["restarts"] for name, each in stats["stages"].items()} == ring.restarts
    for worker in ring.workers:
        if not worker.launch.alias:
            assert worker.process.adapters == {asked["path"]} - {None}


@pytest.mark.parametrize("stage", [m.TOKENIZER, m.SCHEDULER, m.DETOKENIZER])
def test_the_worker_and_what_it_has_computed_outlive_a_stage(stage, tokenizer_file):
    with Ring(0, tokenizer_file) as ring:
        ring.run_until(ring.gateway.ready.is_set)
        [worker], reply = ring.workers, ask(ring, [1] * 20, 25)
        ring.run_until(lambda: len(reply.deltas) > 3)
        ring.kill(stage)
        ring.run_until(lambda: reply.over)
        assert_as_if_undisturbed(reply)
        assert ring.workers == [worker]
        assert {worker.process.model.computed[f"{reply.request.id}/0", at] for at in range(20)} == {
            1
        }


@pytest.mark.parametrize("seed", range(len(SEEDS) // 10))
@pytest.mark.parametrize("stage", [m.TOKENIZER, m.SCHEDULER, m.DETOKENIZER])
def test_a_request_that_keeps_killing_a_stage_fails_alone(stage, seed, tokenizer_file):
    with Ring(seed, tokenizer_file) as ring:
        ring.run_until(ring.gateway.ready.is_set)
        ring.allergic = stage
        replies = [ask(ring, [n, 2], 30) for n in range(3)]
        culprits = [ask(ring, [DEADLY]) for _ in range(1 + seed % 2)]
        replies += [ask(ring, [n, 1]) for n in range(8)]
        ring.run_until(lambda: all(each.over for each in replies + culprits))
        for reply in replies:
            assert_as_if_undisturbed(reply)
        for each in culprits:
            assert (each.error.code, each.error.status) == ("request_failed", 500)
            assert f"the {stage} was killed on this request" in str(each.error)
        assert not ring.gateway.recovery.failure
        assert_nothing_is_left(ring)


@pytest.mark.parametrize("stage", [m.TOKENIZER, m.SCHEDULER, m.DETOKENIZER])
def test_a_request_that_only_waits_in_the_queue_is_not_blamed(stage, tokenizer_file, monkeypatch):
    monkeypatch.setattr(recovery, "QUEUED_AFTER", 0)
    with Ring(0, tokenizer_file, max_batch_size=1) as ring:
        ring.run_until(ring.gateway.ready.is_set)
        replies = [ask(ring, [1], 46), ask(ring, [2])]
        ring.run_until(lambda: replies[0].deltas and replies[1].tokenized)
        for _ in range(6):
            ring.kill(stage)
            ring.run_until(lambda n=len(replies[0].deltas): len(replies[0].deltas) > n + 2)  # noqa: B008
        assert not replies[1].started
        ring.run_until(lambda: replies[1].over)
        assert_as_if_undisturbed(replies[1])


@pytest.mark.parametrize(("pause", "ends"), [(1, True), (recovery.STEADY_AFTER + 1, False)])
def test_a_stage_that_keeps_dying_ends_the_server(pause, ends, tokenizer_file):
    with Ring(0, tokenizer_file) as ring:
        for _ in range(recovery.MAX_LOSSES):
            assert not ring.gateway.recovery.failure
            ring.kill(m.DETOKENIZER)
            ring.wait(pause)
        assert ("the detokenizer keeps dying" in str(ring.gateway.recovery.failure)) == ends
