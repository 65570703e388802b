"""One worker's disk tier: a gate for its scheduler, and a writer that follows its steps."""

from minivllm.scheduler.batch import ScheduledBatch
from minivllm.scheduler.disk.chains import Chains
from minivllm.scheduler.disk.costs import Costs
from minivllm.scheduler.disk.gate import DiskGate
from minivllm.scheduler.disk.writer import DiskWriter
from minivllm.scheduler.scheduler import Scheduler
from minivllm.wire import messages as m
from minivllm.wire.loop import Send

REPLY_INTERVAL = 256  # tokens of a reply between writes, since each one touches the whole chain


class DiskTier:
    def __init__(self, scheduler: Scheduler, sliding: list[m.SlidingGroup], send: Send) -> None:
        chains = Chains(scheduler.cache.pool.prefix_cache, [group.reach for group in sliding])
        stats = scheduler.tracker.disk_stats
        self._scheduler = scheduler
        self._costs = Costs()
        self._writer = DiskWriter(chains, stats, send)
        self._gate = scheduler.disk = DiskGate(chains, self._costs, stats, send)

    @property
    def busy(self) -> bool:
        """Whether more may be written. A sequence's last step in flight leaves a checkpoint."""
        return self._writer.busy or bool(self._scheduler.in_flight)

    def on_step(self, batch: ScheduledBatch, output: m.ModelRunnerOutput) -> None:
        if batch.prefill_tokens >= batch.cache.pool.block_size:
            self._costs.computing.record(batch.num_tokens, output.seconds)
        for sequence, _ in batch.scheduled:
            computed = sequence.num_computed
            due = computed % REPLY_INTERVAL < len(output.tokens.get(sequence.id, ()))
            if (failure := output.failed.get(sequence.id)) and failure.code == "not_finite":
                self._writer.forget(sequence)
            elif due or sequence.finished or computed <= sequence.prefill_end:
                self._writer.offer(sequence)

    def on_message(self, message: m.FromDisk) -> None:
        match message:
            case m.DiskFound():
                self._gate.on_found(message.ticket, self._writer.sound(message.names))
            case m.DiskLoaded():
                self._gate.on_loaded(message)
            case m.DiskStored():
                self._writer.on_stored(message)

    def flush(self) -> None:
        self._writer.flush(spare=len(self._scheduler.running))
