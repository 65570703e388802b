"""What `minivllm serve` does with its processes, shown on shell scripts in place of the stages."""

import asyncio
import os

import pytest

from minivllm.cli import serve

IDLE = "while :; do sleep 0.05; done"


@pytest.fixture
def supervise(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(prefix=True, **scripts):
        commands = {name: ["sh", "-c", script] for name, script in scripts.items()}
        code = asyncio.run(serve.Supervisor(prefix).run(commands, dict(os.environ)))
        return code, capsys.readouterr().out

    return run


def test_any_exit_stops_the_others_and_is_a_failure(supervise):
    code, out = supervise(frontend=IDLE, tokenizer="echo bye >&2")
    assert code == 1 and " tokenizer   | bye\n" in out and "frontend stopped (rc=-15)" in out


def test_a_stage_that_will_not_stop_is_killed(supervise, monkeypatch):
    monkeypatch.setattr(serve, "KILL_AFTER", 0.1)
    stubborn = f"trap '' TERM; touch ready; {IDLE}"
    code, out = supervise(frontend=stubborn, tokenizer="until [ -e ready ]; do sleep 0.05; done")
    assert code == 1 and "frontend stopped (rc=-9)" in out


@pytest.mark.parametrize(("status", "expected"), [(0, 0), (3, 1)])
def test_a_signal_reaches_all_and_a_second_hurries_the_frontend(supervise, status, expected):
    draining = f"trap 'kill $PPID' TERM; trap 'exit {status}' INT; kill $PPID; {IDLE}"
    waiting = "trap 'touch stopping' TERM; touch ready; until [ -e over ]; do sleep 0.05; done"
    first = "until [ -e ready ]; do sleep 0.05; done; trap 'touch over' EXIT"
    # A loop's status is its last `sleep`'s, which the SIGTERM may have ended.
    code, out = supervise(frontend=f"{first}; {draining}", tokenizer=f"{waiting}; exit 0")
    assert f"frontend stopped (rc={status})" in out and "tokenizer stopped (rc=0)" in out
    assert code == expected and out.count("SIGTERM received") == 2 and os.path.exists("stopping")


def test_json_lines_of_any_length_get_no_prefix(supervise):
    _, out = supervise(prefix=False, frontend="printf '{%0200000d}\\n' 0")
    assert "{" + "0" * 200_000 + "}" in out.splitlines()
