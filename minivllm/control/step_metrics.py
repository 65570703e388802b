"""Count and log the steps that the workers finish."""

import logging
from collections import deque

from minivllm.scheduler.batch import ScheduledBatch
from minivllm.utils.histogram import COUNTS, Histogram
from minivllm.utils.logs import log
from minivllm.wire.messages import ModelRunnerOutput

RATE_WINDOW = 5.0  # seconds that throughput is averaged over
LOG_INTERVAL = 1.0  # seconds between batches logged at level info


class StepMetrics:
    def __init__(self, log_batches: bool) -> None:
        names = ("steps", "prefill_tokens", "generated_tokens", "padding_rows", "busy_seconds")
        self.totals: dict[str, float] = dict.fromkeys((*names, "batched_choices"), 0)
        self.batch_size = Histogram(COUNTS[:13])
        self.step_tokens = Histogram(COUNTS)
        self._recent: deque[tuple[float, int, int]] = deque()  # (time, prefilled, generated)
        self._log_at = 0.0 if log_batches else float("inf")
        self._debug = log.is_enabled_for(logging.DEBUG)

    def record(self, batch: ScheduledBatch, output: ModelRunnerOutput, now: float) -> None:
        prefilled = batch.prefill_tokens
        generated = sum(map(len, output.tokens.values()))
        self.totals["steps"] += 1
        self.totals["prefill_tokens"] += prefilled
        self.totals["generated_tokens"] += generated
        self.totals["padding_rows"] += output.padding
        self.totals["busy_seconds"] += output.seconds
        self.totals["batched_choices"] += len(batch.scheduled)
        self.batch_size.observe(len(batch.scheduled))
        self.step_tokens.observe(batch.num_tokens)
        self._recent.append((now, prefilled, generated))
        self._expire(now)
        if now >= self._log_at:
            self._log_at = now + LOG_INTERVAL
            log.info("batch", **_describe(batch, output))
        elif self._debug:
            ids = [sequence.id for sequence, _ in batch.scheduled]
            log.debug("batch", **_describe(batch, output), requests=ids)

    def throughput(self, now: float) -> dict[str, float]:
        self._expire(now)
        return {
            "prompt_tokens_per_s": sum(entry[1] for entry in self._recent) / RATE_WINDOW,
            "generation_tokens_per_s": sum(entry[2] for entry in self._recent) / RATE_WINDOW,
        }

    def _expire(self, now: float) -> None:
        while self._recent and self._recent[0][0] < now - RATE_WINDOW:
            self._recent.popleft()


def _describe(batch: ScheduledBatch, output: ModelRunnerOutput) -> dict[str, float | str]:
    return {
        "worker": output.worker,
        "step": batch.step.number,
        "size": len(batch.scheduled),
        "mean_length": round(batch.total_length / len(batch.scheduled), 1),
        "prefill_tokens": batch.prefill_tokens,
        "decode_tokens": len(batch.step.decodes),
        "padding": round(output.padding / (batch.num_tokens + output.padding), 3),
        "ms": round(1000 * output.seconds, 1),
    }
