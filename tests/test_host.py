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
        (V2, {"memory.max": "9000", "memory.high": "5000", "memory.stat": "anon 1000"}),
        (V2, {"memory.max": "5000", "memory.high": "max", "memory.stat": "anon 1\nshmem 999"}),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.stat": "shmem 5\ntotal_rss 1\ntotal_shmem 999",
            },
        ),
    ],
)
def test_memory_follows_the_limit(machine, groups, files):
    assert host.available_memory(machine(groups, files)) == 4000
    assert host.total_memory(machine(groups, files)) == 5000


@pytest.mark.parametrize(
    ("per_socket", "mask", "workers", "threads"),
    [
        (8, [0, 1, 16, 17], 1, 2),  # two cores, with their siblings
        (8, [0, 1, 2, 3], 1, 4),
        (8, range(32), 1, 8),
        (8, range(32), 2, 8),
        (8, range(32), 3, 5),
        (96, range(384), 1, 64),
    ],
)
def test_threads_on_two_sockets(machine, monkeypatch, per_socket, mask, workers, threads):
    root, cores = machine(V2, {}), 2 * per_socket
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: mask)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: cores)
    for cpu in mask:
        (folder := root / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % cores},{cpu % cores + cores}")
        (folder / "physical_package_id").write_text(str(cpu % cores // per_socket))
    assert host.default_threads(workers, root) == threads
