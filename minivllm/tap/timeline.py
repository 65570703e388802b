"""Print each request's timeline as it ends."""

from collections.abc import Callable
from datetime import datetime

from minivllm.logs import printable
from minivllm.tap.colours import BOLD, FAINT, Paint
from minivllm.tap.tapped import Tapped, View
from minivllm.tracing.journeys import TYPES, Journeys
from minivllm.tracing.phases import Journey, Phase

BAR = 24  # characters


class JourneyView(View):
    """A view of whole requests."""

    def __init__(self, follows: Callable[[str], bool]) -> None:
        self._journeys = Journeys(lambda each: self.show(each) if follows(each.id) else None)
        self._latest = 0.0

    def see(self, tapped: Tapped) -> None:
        self._latest = tapped.time
        if tapped.type in TYPES:
            self._journeys.see(tapped.time, tapped.receiver, tapped.message)

    def close(self) -> None:
        self._journeys.close(self._latest)

    def show(self, journey: Journey) -> None:
        raise NotImplementedError


class Timelines(JourneyView):
    def show(self, journey: Journey) -> None:
        paint = Paint()
        print(paint(printable(_heading(journey)), BOLD))
        phases = sorted(journey.phases, key=lambda phase: phase.choice or 0)
        several = any(phase.choice for phase in phases)
        for phase in phases:
            if phase.end > phase.start:
                name = phase.name + (
                    f" /{phase.choice}" if several and phase.choice is not None else ""
                )
                place = printable(f"{phase.process:<11} {name:<{10 if several else 8}}")
                bar = paint.process(f"{place} {_bar(phase, journey)}", phase.process)
                about = " ".join(f"{key}={value}" for key, value in phase.figures().items())
                print(f"{_ms(phase.end - phase.start):>12}  {bar} {printable(about)}".rstrip())
        for process, (seconds, count) in journey.hops.items():
            hop, note = f"{process:<11}", paint("for each token on its way back", FAINT)
            print(f"{_ms(seconds / count):>12}  {paint.process(hop, process)} {note}")
        print()


def _heading(journey: Journey) -> str:
    clock = datetime.fromtimestamp(journey.start).time().isoformat("milliseconds")
    parts = [", ".join(sorted(journey.outcomes)) + f" after {_ms(journey.end - journey.start)}"]
    if not journey.whole:
        parts.append("it began before the tap")
    elif journey.first_token_at:
        parts.append(f"first token after {_ms(journey.first_token_at - journey.start)}")
    return f"{clock} {journey.id}: {'; '.join(parts)}"


def _bar(phase: Phase, journey: Journey) -> str:
    scale = BAR / max(journey.end - journey.start, 1e-9)
    before = min(BAR - 1, max(0, round((phase.start - journey.start) * scale)))
    length = min(BAR, round((phase.end - journey.start) * scale)) - before
    return f"{' ' * before}{'█' * length if length > 0 else '▏'}".ljust(BAR)


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{2 if seconds < 0.01 else 1}f} ms"
