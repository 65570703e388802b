"""Run each part in a process of its own, so that a crash or a hang costs only that part."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Part:
    name: str
    arguments: list[str]  # after `python -m`
    limit: float  # seconds
    env: dict[str, str] = field(default_factory=dict)


class Report:
    """Rewritten after every part, so that a run which is cut off still leaves its results."""

    def __init__(self, path: Path, seconds: float, about: dict[str, Any]) -> None:
        self.parts: dict[str, dict[str, Any]] = {}
        self.content = {**about, "parts": self.parts}
        self._path, self._deadline = path, time.monotonic() + seconds
        self._lock = threading.Lock()

    def run(self, parts: list[Part], at_once: int) -> None:
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(self._run, parts))

    def save(self) -> None:
        self._path.write_text(json.dumps(self.content, indent=1) + "\n")

    def _run(self, part: Part) -> None:
        began = time.monotonic()
        outcome = _execute(part, min(part.limit, self._deadline - began))
        outcome["seconds"] = round(time.monotonic() - began, 1)
        with self._lock:
            self.parts[part.name] = outcome
            self.save()
            details = outcome.get("figures") or outcome["output"][-1500:].strip()
            verdict = "ok" if outcome["ok"] else "FAILED"
            print(f"{verdict} {part.name} ({outcome['seconds']} s): {details}", flush=True)


def _execute(part: Part, limit: float) -> dict[str, Any]:
    if limit <= 0:
        return {"ok": False, "output": "no time was left for it"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *part.arguments],
            cwd=ROOT,
            env=os.environ | part.env,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            code, note = process.wait(limit), ""
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            code, note = process.wait(), f"\nstopped after {limit:.0f} s"
        log.seek(0)
        output = log.read()
    if code:
        return {"ok": False, "output": output[-20_000:] + note}
    for line in reversed(lines := output.strip().splitlines()):
        with contextlib.suppress(ValueError):
            if isinstance(figures := json.loads(line), dict):
                return {"ok": True, "figures": figures}
    return {"ok": True, "output": "".join(lines[-1:])}
