"""Container limits, read from a made-up /proc and /sys."""

import pytest

from minivllm.utils import host

V2, V1 = "0::/pod/app", "3:cpu,cpuacct:/app\n2:memory:/app"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 8)

    def build(groups, files):
        named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (named | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return build


def quota(value):
    folder = "cpu,cpuacct/app"
    return {f"{folder}/cpu.cfs_quota_us": value, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (V2, {"pod/app/cpu.max": "max 100000"}, 8),
        (V2, {"pod/app/cpu.max": "600000 100000", "pod/cpu.max": "350000 100000"}, 3),
        (V2, {"cpu.max": "50000 100000"}, 1),
        (V1, quota("200000"), 2),
        (V1, quota("-1"), 8),
    ],
)
def test_threads_follow_the_quota(machine, groups, files, cores):
    assert host.usable_cores(machine(groups, files)) == cores


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (V2, {"pod/memory.max": "5000", "pod/memory.stat": "anon 1000\nfile 3000"}),
        (V1, {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 1000"}),
    ],
)
def test_memory_follows_the_limit(machine, groups, files):
    assert host.available_memory(machine(groups, files)) == 4000
    assert host.total_memory(machine(groups, files)) == 5000
