"""The NVIDIA driver's version, which torch does not tell."""

import ctypes


def driver_version() -> str | None:
    """Ask NVML, the library behind nvidia-smi, which comes with the driver."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    text = ctypes.create_string_buffer(96)
    nvml.nvmlSystemGetDriverVersion(text, len(text))
    nvml.nvmlShutdown()
    return text.value.decode() or None
