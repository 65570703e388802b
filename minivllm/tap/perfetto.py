"""Write Chrome's JSON trace format, which Perfetto opens."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minivllm.tap.listener import Tapped
from minivllm.tap.recording import create_private
from minivllm.tap.timeline import Timelines
from minivllm.tracing.tracer import RequestTimeline
from minivllm.wire import messages as m

GROUPS = ("workers", "messages", "requests")


class Perfetto(Timelines):
    """A track for each worker's steps, each process's messages, and each choice's phases."""

    def __init__(self, path: Path, follows: Callable[[str], bool]) -> None:
        super().__init__(follows)
        self._file = create_private(path)
        self._separator = "[\n"
        self._tracks: dict[tuple[str, str], dict[str, int]] = {}
        self._steps: dict[tuple[str, int], m.SchedulerOutput] = {}
        self._busy_until: dict[str, float] = {}
        self._zero = 0.0
        for number, group in enumerate(GROUPS, 1):
            self._write(ph="M", name="process_name", pid=number, args={"name": group})

    def see(self, tapped: Tapped) -> None:
        self._zero = self._zero or tapped.time - 60  # a step may have begun before the tap did
        track = self._track("messages", tapped.sender)
        args = {"to": tapped.receiver, "bytes": len(tapped.frame)}
        self._write(ph="i", name=tapped.type, ts=self._micros(tapped.time), args=args, **track)
        super().see(tapped)
        match message := tapped.message if tapped.type in ("Step", "StepResult") else None:
            case m.SchedulerOutput():
                self._steps[tapped.receiver, message.number] = message
            case m.ModelRunnerOutput():
                self._add_step(message, tapped.time)

    def show(self, timeline: RequestTimeline) -> None:
        for phase in timeline.phases:
            if phase.end > phase.start:
                track = self._track("requests", f"{timeline.id}/{phase.choice or 0}")
                args = {"process": phase.process, **phase.attributes()}
                self._slice(track, phase.name, phase.start, phase.end, args)

    def close(self) -> None:
        super().close()
        with self._file:
            self._file.write(b"\n]\n")

    def _add_step(self, output: m.ModelRunnerOutput, end: float) -> None:
        worker = output.worker
        if not (step := self._steps.pop((worker, output.step), None)):
            return
        start = max(end - output.seconds, self._busy_until.get(worker, 0))
        self._busy_until[worker] = end
        rows = {"decode": len(step.decodes), "prefill": sum(c.length for c in step.prefills)}
        name = " + ".join(kind for kind, count in rows.items() if count)
        track = self._track("workers", worker)
        self._slice(track, name, start, end, rows | {"step": output.step})
        self._write(ph="C", name=f"{worker} rows", ts=self._micros(start), args=rows, **track)

    def _slice(self, track: dict[str, int], name: str, start: float, end: float, args: Any) -> None:
        first, last = self._micros(start), self._micros(end)
        self._write(ph="X", name=name, ts=first, dur=last - first, args=args, **track)

    def _track(self, group: str, name: str) -> dict[str, int]:
        if (group, name) not in self._tracks:
            track = {"pid": 1 + GROUPS.index(group), "tid": 10 + len(self._tracks)}
            self._tracks[group, name] = track
            self._write(ph="M", name="thread_name", args={"name": name}, **track)
        return self._tracks[group, name]

    def _micros(self, time: float) -> int:
        return round(1e6 * (time - self._zero))

    def _write(self, **event: Any) -> None:
        self._file.write((self._separator + json.dumps(event)).encode())
        self._separator = ",\n"
