import json

from tests.support.server import eventually
from tools import gpu_check
from tools.gpu.parts import Part, Report
from tools.gpu.speed import ask_nvidia_smi, watching_the_gpu


def python(name, code, limit=60):
    return Part(name, ["timeit", "-n1", "-r1", code], limit)


def test_a_failure_or_a_hang_costs_only_its_own_part(tmp_path):
    parts = [
        python("fails", "1 / 0"),
        python("hangs", "time.sleep(600)", limit=0.5),
        python("measures", """print('{"rate": 3}')"""),
    ]
    Report(tmp_path / "report.json", 600, {}).run(parts, at_once=1)
    fails, hangs, measures = json.loads((tmp_path / "report.json").read_text())["parts"].values()
    assert not fails["ok"] and "ZeroDivisionError" in fails["output"]
    assert not hangs["ok"] and "stopped after" in hangs["output"]
    assert measures["ok"] and measures["figures"] == {"rate": 3}


def test_targets_are_judged_where_there_are_figures(tmp_path, monkeypatch):
    ours = {"solo_tokens_per_s": 169, "crowd_tokens_per_s": 30, "busy_by_nvidia_smi": 0.95}
    figures = {"speed llama-3-8b": ours, "peer llama-3-8b": {"crowd_tokens_per_s": 10}}

    def execute(part, _):
        return {"ok": part.name in figures, "figures": figures.get(part.name, {}), "output": ""}

    monkeypatch.setattr("tools.gpu.parts._execute", execute)
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # so that it is put back afterwards
    report = Report(tmp_path / "report.json", 600, {})
    gpu_check.with_gpu(report, "folder", gpu_check.REAL_SHAPES)
    judged = json.loads((tmp_path / "report.json").read_text())["h100_targets"].values()
    assert [(t["measured"], t["met"]) for t in judged] == [(169, False), (3, True), (0.95, True)]


def test_nvidia_smi_is_read_if_it_is_there(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert ask_nvidia_smi() is None
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '1523, 97'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    with watching_the_gpu() as samples:
        assert eventually(lambda: samples)[0] == (1523, 97)
