from types import SimpleNamespace

import pytest
import structlog

from minivllm.scheduler.stage import SchedulerStage
from minivllm.settings import Settings
from minivllm.wire import messages as m
from tests.support.simulator import BLOCK, PretendWorker, task


def sent(stage, now, kind):
    return [message for _, message in stage.flush(now) if isinstance(message, kind)]


@pytest.fixture
def stage():
    structlog.reset_defaults()
    stage, manifest = SchedulerStage(Settings(), 0.05, True), SimpleNamespace(name="model")
    stage.flush(0)
    stage.handle(m.Prepared(manifest), 0)
    [(_, loaded)] = stage.handle(
        m.WorkerReady("worker", 1, 64, BLOCK, 100, 64, 256, 8, 32, 8, 1), 0
    )
    stage.handle(loaded, 0)
    yield stage
    structlog.reset_defaults()


def test_it_wakes_itself_when_the_window_ends(stage):
    stage.handle(m.Admit([task("a", [1])], more_follow=True), 1)
    assert not sent(stage, 1, m.Step)
    assert stage.wake_at == 1.05
    assert sent(stage, stage.wake_at, m.Step)


@pytest.mark.parametrize(
    ("busy", "progress", "serving"),
    [(True, range(60), True), (True, [7] * 60, False), (False, [7] * 60, True)],
    ids=["a long step", "a stuck step", "idle"],
)
def test_a_busy_worker_is_not_taken_for_a_frozen_one(stage, busy, progress, serving):
    stage.handle(m.Admit([task("a", [1])] * busy, False), 0)
    stage.flush(0)
    for now, count in enumerate(progress):
        stage.handle(m.Heartbeat("worker", count), now)
    assert sent(stage, 60, m.Stats)[0].serving == serving


def test_batches_are_logged_once_a_second_and_all_at_debug(stage):
    worker = PretendWorker()
    stage.handle(m.Admit([task("a", [1] * 3, 25), task("b", [2] * 7, 25)], False), 0)
    with structlog.testing.capture_logs() as lines:
        for tick in range(25):
            [step] = sent(stage, tick / 8, m.Step)
            stage.handle(worker.run(step), tick / 8)
    assert [line["step"] for line in lines if line["log_level"] == "info"] == [1, 9, 17, 25]
    assert len(lines) == 25 and lines[1]["requests"] == ["a/0", "b/0"]
    figures = ("size", "mean_length", "prefill_tokens", "decode_tokens", "padding")
    assert [[line[name] for name in figures] for line in lines[:2]] == [
        [2, 5, 10, 0, 0],
        [2, 6, 0, 2, 0],
    ]
