"""Start-up on machines that we do not have: a made-up /dev and /sys, and torch's answers."""

import sys
from types import SimpleNamespace

import pytest
import structlog
import torch

from minivllm import LLM, SettingsError
from minivllm.settings import EngineSettings
from minivllm.worker import devices
from minivllm.worker.devices import choose_backend

PROBE = "minivllm.kernels.cuda.probe"
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040).\nPlease update"


def raising(message):
    def fail(*_):
        raise RuntimeError(message)

    return fail


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Three good GPUs, until a test breaks something."""
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia0").touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "RTX 3060")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setitem(sys.modules, PROBE, SimpleNamespace(probe=lambda _: None))
    return lambda worker=0, **settings: devices.choose_gpu(
        EngineSettings(**settings), worker, tmp_path
    )


def test_workers_take_the_gpus_in_turn(choose):
    assert [choose(worker).index for worker in range(5)] == [0, 1, 2, 0, 1]
    assert choose(device="cpu") is None


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("target", "value", "message"),
    [
        ("torch.version.cuda", None, "CPU-only build. Install one with CUDA"),
        ("torch.cuda.init", raising(OLD_DRIVER), "too old .* needs CUDA 13.0. Update the driver"),
        ("torch.cuda.init", raising("Error 803: unsupported driver"), "Error 803.*nvidia-smi"),
        ("torch.cuda.get_device_capability", lambda _: (7, 5), "is 7.5.*backend = reference"),
    ],
)
def test_an_unusable_gpu_stops_the_start(choose, monkeypatch, device, target, value, message):
    monkeypatch.setattr(target, value)
    with pytest.raises(SettingsError, match=f"{message}.*device = cpu"):
        choose(device=device)


def test_what_triton_lacks_is_named(choose, monkeypatch, tmp_path):
    def assert_refused(message):
        with pytest.raises(SettingsError, match=f"cannot use RTX 3060: {message}"):
            choose()
        assert choose(backend="reference").type == "cuda"

    sys.modules[PROBE].probe = raising("no kernel image")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_refused("Triton needs a C compiler.*apt install gcc")
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(devices.sysconfig, "get_path", lambda _: str(tmp_path))
    assert_refused("Triton needs Python.h")
    (tmp_path / "Python.h").touch()
    assert_refused("a test kernel failed with 'no kernel image'")
    monkeypatch.delitem(sys.modules, PROBE)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_refused("triton is not installed")


def test_the_cpu_is_taken_in_silence_only_if_no_gpu_is_meant_for_us(choose, monkeypatch, tmp_path):
    def warnings():
        with structlog.testing.capture_logs() as lines:
            assert choose() is None
        return [line["event"] for line in lines]

    monkeypatch.setattr(torch.cuda, "init", raising("Found no NVIDIA driver on your system"))
    with monkeypatch.context() as hiding:
        hiding.setenv("CUDA_VISIBLE_DEVICES", "")
        assert not warnings()
    (tmp_path / "dev/nvidia0").unlink()
    assert not warnings()
    with pytest.raises(SettingsError, match="Found no NVIDIA driver"):
        choose(device="cuda")
    (card := tmp_path / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    assert "no driver for it" in warnings()[0]


@pytest.mark.parametrize("setting", [{"deterministic": True}, {"arithmetic": "int16"}])
def test_a_setting_that_the_backend_cannot_honour_is_refused(tiny_llama, setting):
    with pytest.raises(SettingsError, match=next(iter(setting))):
        LLM(tiny_llama, backend="reference", **setting)


def test_a_cpu_that_the_kernels_cannot_use_is_explained(monkeypatch):
    monkeypatch.setattr("minivllm.kernels.cpu.simd.vector.FEATURES", ["+sse2", "-f16c"])
    with pytest.raises(SettingsError, match=r"lacks the F16C.*backend = reference"):
        choose_backend(EngineSettings(device="cpu"), 0)
