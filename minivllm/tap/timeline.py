"""Print each request's timeline as it ends."""

from collections.abc import Callable
from datetime import datetime

from minivllm.tap.listener import Tapped, View
from minivllm.tap.misses import describe_miss
from minivllm.tracing.tracer import TYPES, Phase, RequestTimeline, RequestTracer
from minivllm.utils.logs import printable
from minivllm.utils.terminal import BOLD, FAINT, Paint

BAR_WIDTH = 24  # characters


class Timelines(View):
    """Prints each followed request's timeline as it ends. A subclass may `show` it otherwise."""

    def __init__(self, follows: Callable[[str], bool]) -> None:
        self._tracer = RequestTracer(lambda each: self.show(each) if follows(each.id) else None)
        self._latest = 0.0

    def see(self, tapped: Tapped) -> None:
        self._latest = tapped.time
        if tapped.type in TYPES:
            self._tracer.on_message(tapped.time, tapped.receiver, tapped.message)

    def close(self) -> None:
        self._tracer.close(self._latest)

    def show(self, timeline: RequestTimeline) -> None:
        paint = Paint()
        print(paint(printable(_heading(timeline)), BOLD))
        phases = sorted(timeline.phases, key=lambda phase: phase.choice or 0)
        several = any(phase.choice for phase in phases)
        for phase in (each for each in phases if each.end > each.start):
            name = phase.name + f" /{phase.choice}" * (several and phase.choice is not None)
            place = printable(f"{phase.process:<11} {name:<{10 if several else 8}}")
            bar = paint.process(f"{place} {_bar(phase, timeline)}", phase.process)
            details = " ".join(f"{key}={value}" for key, value in phase.attributes().items())
            print(f"{_ms(phase.end - phase.start):>12}  {bar} {printable(details)}".rstrip())
        for process, (seconds, count) in timeline.hops.items():
            note = paint("for each token on its way back", FAINT)
            print(f"{_ms(seconds / count):>12}  {paint.process(f'{process:<11}', process)} {note}")
        if timeline.miss:
            print(f"{'cache miss':>12}  {printable(describe_miss(timeline.miss))}")
        print()


def _heading(timeline: RequestTimeline) -> str:
    clock = datetime.fromtimestamp(timeline.start).time().isoformat("milliseconds")
    parts = [", ".join(sorted(timeline.outcomes)) + f" after {_ms(timeline.end - timeline.start)}"]
    if not timeline.whole:
        parts.append("it began before the tap")
    elif timeline.first_token_at:
        parts.append(f"first token after {_ms(timeline.first_token_at - timeline.start)}")
    model = f" for {timeline.model}" if timeline.model else ""
    return f"{clock} {timeline.id}{model}: {'; '.join(parts)}"


def _bar(phase: Phase, timeline: RequestTimeline) -> str:
    scale = BAR_WIDTH / max(timeline.end - timeline.start, 1e-9)
    before = min(BAR_WIDTH - 1, max(0, round((phase.start - timeline.start) * scale)))
    length = min(BAR_WIDTH, round((phase.end - timeline.start) * scale)) - before
    return f"{' ' * before}{'█' * length if length > 0 else '▏'}".ljust(BAR_WIDTH)


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{2 if seconds < 0.01 else 1}f} ms"
