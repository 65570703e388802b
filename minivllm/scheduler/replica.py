"""One incarnation of a worker, as the scheduler sees it."""

from typing import Any

from minivllm.scheduler.grammar_gate import GrammarGate
from minivllm.scheduler.kv_cache import KVCacheManager
from minivllm.scheduler.scheduler import Limits, Scheduler
from minivllm.wire.messages import Abort, Heartbeat, WorkerReady
from minivllm.wire.parts import Manifest, Task, job_id

FROZEN_AFTER = 4.0  # seconds with no heartbeat, or with work in hand and no progress


class Replica:
    def __init__(self, ready: WorkerReady, manifest: Manifest, window: float, now: float) -> None:
        self.ready, self.manifest = ready, manifest
        self.scheduler = Scheduler(
            KVCacheManager(ready.blocks, ready.block_size, ready.prefix_blocks),
            Limits(
                ready.max_batch_size,
                ready.max_batch_tokens,
                ready.max_batch_draws,
                ready.steps_in_flight,
                window,
            ),
        )
        self.gate = GrammarGate()
        self.gpu_memory: dict[str, int] | None = None
        self._progress, self._alive_at = -1, now

    def add(self, task: Task, now: float) -> None:
        if task.grammar:
            self.gate.hold(task, task.grammar)
        else:
            self._queue(task, now)

    def compiled(self, request: str, now: float) -> None:
        if task := self.gate.let_through(request):
            self._queue(task, now)

    def abort(self, abort: Abort) -> None:
        self.gate.drop(abort.id)
        for choice in abort.choices:
            self.scheduler.abort(job_id(abort.id, choice))

    def _queue(self, task: Task, now: float) -> None:
        for job in task.jobs():
            self.scheduler.add(job, now)

    def heartbeat(self, beat: Heartbeat, now: float) -> None:
        """A long step is not a freeze, as long as the kernels' count keeps rising."""
        self.gpu_memory = beat.gpu_memory
        if beat.progress != self._progress or not self.scheduler.in_flight:
            self._progress, self._alive_at = beat.progress, now

    def frozen(self, now: float) -> bool:
        return now - self._alive_at > FROZEN_AFTER

    def figures(self) -> dict[str, Any]:
        scheduler, cache = self.scheduler, self.scheduler.cache
        return {
            "queue_depth": len(scheduler.waiting) + len(self.gate.held),
            "active_requests": len(scheduler.running),
            "active_batches": len(scheduler.in_flight),
            "preemptions": scheduler.preemptions,
            "cache": {
                "used_bytes": (cache.used + cache.idle) * self.ready.block_bytes,
                "total_bytes": cache.blocks * self.ready.block_bytes,
                "evictions": cache.evictions,
                "active_tokens": sum(sequence.computed for sequence in scheduler.running.values()),
                "active_blocks": cache.used,
            },
        }
