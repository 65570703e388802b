"""What the self-check found, kept for later starts with the same device, software and model."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import torch
import triton

from minivllm import __version__
from minivllm.kernels.interface import CheckedModel

if TYPE_CHECKING:
    from minivllm.kernels.cuda.backend import CudaBackend

VERSION = 1  # of the file; raise it too when a kernel or the check changes between releases


class Record(msgspec.Struct):
    version: int = VERSION
    complete: bool = False  # if not, a check was cut short by what `failed` names last
    failed: dict[str, str] = {}  # the cause, by the name of a kernel or of graphs


class Verdicts:
    def __init__(self, path: Path) -> None:
        self._path = path
        record = Record()
        with contextlib.suppress(OSError, msgspec.DecodeError):  # the check is then run again
            record = msgspec.json.decode(path.read_bytes(), type=Record)
        self.complete, self.failed = record.complete, record.failed

    @staticmethod
    def of(backend: "CudaBackend", model: CheckedModel) -> "Verdicts":
        ops = backend.ops
        software = VERSION, __version__, torch.__version__, triton.__version__
        sizes = model.rows, model.sequences, model.length
        key = (ops.device.identity, software, ops.dtype, ops.deterministic, model.key, sizes)
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        return Verdicts(model.state_dir / "self-check" / f"{name}.json")

    def save(self, failed: dict[str, str], complete: bool) -> None:
        partial = self._path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(msgspec.json.encode(Record(VERSION, complete, failed)))
            partial.replace(self._path)
