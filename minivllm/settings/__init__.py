"""Every setting, and where its value comes from."""

from minivllm.settings.sources import (
    as_environment,
    changed_settings,
    configure_process,
    load_settings,
)
from minivllm.settings.table import LIVE_SETTINGS, MAX_WORKERS, EngineSettings, Settings

__all__ = [
    "LIVE_SETTINGS",
    "MAX_WORKERS",
    "EngineSettings",
    "Settings",
    "as_environment",
    "changed_settings",
    "configure_process",
    "load_settings",
]
