import pytest
import structlog

from minivllm.utils.logs import configure_logs
from minivllm.wire import messages as m
from tests.support.simulator import tokenized_request
from tests.support.world import World


@pytest.fixture(autouse=True)
def every_log():
    configure_logs("debug", "text")


def steps_at(world, now):
    return [
        message for _, message in world.stage.flush(now) if isinstance(message, m.SchedulerOutput)
    ]


def test_it_wakes_itself_when_the_window_ends():
    world = World(batch_window_ms=50)
    world.stage.handle(m.Admit([tokenized_request("a", [1])], more_follow=True), world.now)
    assert not steps_at(world, world.now)
    assert world.stage.wake_at == world.now + 0.05
    assert steps_at(world, world.stage.wake_at)


def test_batches_are_logged_once_a_second_and_all_at_debug():
    world = World()
    stage = world.stage
    [worker] = world.living
    sent = []
    stage.handle(
        m.Admit([tokenized_request("a", [1] * 3, 25), tokenized_request("b", [2] * 7, 25)], False),
        101,
    )
    with structlog.testing.capture_logs() as lines:
        for tick in range(25):
            sent += steps_at(world, 101 + tick / 8)
            stage.handle(worker.model.run(sent.pop(0)), 101 + tick / 8)
    assert [line["step"] for line in lines if line["log_level"] == "info"] == [1, 9, 17, 25]
    assert len(lines) == 25 and lines[1]["requests"] == ["a/0", "b/0"]
    figures = ("size", "mean_length", "prefill_tokens", "decode_tokens", "padding")
    assert [[line[name] for name in figures] for line in lines[:2]] == [
        [2, 5, 10, 0, 0],
        [2, 6, 0, 2, 0],
    ]
