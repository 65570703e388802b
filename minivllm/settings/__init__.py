"""Every setting, and where its value comes from."""

from minivllm.settings.sources import (
    Kind,
    as_environment,
    changed_settings,
    load_settings,
    unknown_variables,
    without_settings,
)
from minivllm.settings.table import (
    LIVE_SETTINGS,
    MAX_WORKERS,
    EngineSettings,
    NamedSettings,
    Settings,
    choices_of,
)

__all__ = [
    "LIVE_SETTINGS",
    "MAX_WORKERS",
    "EngineSettings",
    "Kind",
    "NamedSettings",
    "Settings",
    "as_environment",
    "changed_settings",
    "choices_of",
    "load_settings",
    "unknown_variables",
    "without_settings",
]
