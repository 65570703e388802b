"""A log that nobody reads stops nothing, shown on scripts that only log."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.server import BIN, ROOT, eventually

LOGGER = """
import os, pathlib, time
from minivllm.utils import logs, output
output.BACKLOG_BYTES = 300_000
logs.configure_logs("info", "text")
for number in range(2000):
    logs.log.info("a" * 1000, number=number)
pathlib.Path("logged").touch()
while not os.path.exists("leave"):
    time.sleep(0.02)
"""
SUPERVISOR = """
import asyncio, os, sys
from minivllm.cli.serve import Supervisor
stage = "printf '%01000d\\\\n' $(seq 1000); touch logged; exec sleep 60"
sys.exit(asyncio.run(Supervisor(True).run({"frontend": ["sh", "-c", stage]}, dict(os.environ))))
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def run(*command):
        (tmp_path / "logger.py").write_text(LOGGER)
        (tmp_path / "Procfile").write_text(f"frontend: exec {sys.executable} logger.py")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
        eventually((tmp_path / "logged").exists)
        return started[-1]

    yield run
    (tmp_path / "leave").touch()
    for process in started:
        process.kill()
        process.stdout.close()


def test_a_process_goes_on_and_exits(start, tmp_path):
    process = start(sys.executable, "logger.py")
    (tmp_path / "leave").touch()
    assert process.wait(30) == 0


def test_a_reader_that_returns_gets_whole_lines_in_order_and_the_count_of_the_rest(start):
    numbers = []
    for line in start(sys.executable, "logger.py").stdout:
        if b"lines were dropped" in line:
            break
        numbers.append(int(line.rpartition(b"=")[2]))
    assert numbers == list(range(2000 - int(line.rpartition(b"=")[2])))


@pytest.mark.parametrize(
    ("command", "code"),
    [([sys.executable, "-c", SUPERVISOR], 0), ([BIN / "honcho", "start"], 143)],
    ids=["serve", "honcho"],
)
def test_a_signal_still_stops_the_server(start, command, code):
    (process := start(*command)).send_signal(signal.SIGTERM)
    assert process.wait(30) == code
