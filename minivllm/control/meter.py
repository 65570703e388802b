"""Count and log the work that is done."""

import logging
from collections import deque

from minivllm.scheduler.plan import Plan
from minivllm.utils.histogram import COUNTS, Histogram
from minivllm.utils.logs import log
from minivllm.wire.messages import ModelRunnerOutput

RATE_WINDOW = 5.0  # seconds that throughput is averaged over
LOG_INTERVAL = 1.0  # seconds between batches logged at level info


class Meter:
    def __init__(self, log_batches: bool) -> None:
        names = ("steps", "prefill_tokens", "generated_tokens", "padding_rows", "busy_seconds")
        self.totals: dict[str, float] = dict.fromkeys((*names, "batched_choices"), 0)
        self.batch_size, self.step_tokens = Histogram(COUNTS[:13]), Histogram(COUNTS)
        self._recent: deque[tuple[float, int, int]] = deque()  # (time, prefilled, generated)
        self._log_at = 0.0 if log_batches else float("inf")
        self._debug = log.is_enabled_for(logging.DEBUG)

    def count_step(self, plan: Plan, result: ModelRunnerOutput, now: float) -> None:
        prefilled = plan.prefill_tokens
        generated = sum(map(len, result.tokens.values()))
        self.totals["steps"] += 1
        self.totals["prefill_tokens"] += prefilled
        self.totals["generated_tokens"] += generated
        self.totals["padding_rows"] += result.padding
        self.totals["busy_seconds"] += result.seconds
        self.totals["batched_choices"] += len(plan.parts)
        self.batch_size.observe(len(plan.parts))
        self.step_tokens.observe(plan.tokens)
        self._recent.append((now, prefilled, generated))
        self._expire(now)
        if now >= self._log_at:
            self._log_at = now + LOG_INTERVAL
            log.info("batch", **_describe(plan, result))
        elif self._debug:
            log.debug("batch", **_describe(plan, result), requests=[s.id for s, _ in plan.parts])

    def throughput(self, now: float) -> dict[str, float]:
        self._expire(now)
        return {
            "prompt_tokens_per_s": sum(entry[1] for entry in self._recent) / RATE_WINDOW,
            "generation_tokens_per_s": sum(entry[2] for entry in self._recent) / RATE_WINDOW,
        }

    def _expire(self, now: float) -> None:
        while self._recent and self._recent[0][0] < now - RATE_WINDOW:
            self._recent.popleft()


def _describe(plan: Plan, result: ModelRunnerOutput) -> dict[str, float | str]:
    return {
        "worker": result.worker,
        "step": plan.step.number,
        "size": len(plan.parts),
        "mean_length": round(plan.context / len(plan.parts), 1),
        "prefill_tokens": plan.prefill_tokens,
        "decode_tokens": len(plan.step.decodes),
        "padding": round(result.padding / (plan.tokens + result.padding), 3),
        "ms": round(1000 * result.seconds, 1),
    }
