"""What every command does first."""

from typing import Any

import structlog

from minivllm.settings import Kind, load_settings, unknown_variables
from minivllm.utils.logs import configure_logs, route_library_logs


def start_up(kind: type[Kind], options: dict[str, Any], warn: bool = True) -> Kind:
    settings = load_settings(kind, options)
    configure_logs(settings.log_level, settings.log_format)
    route_library_logs()
    for name in unknown_variables() if warn else ():
        structlog.get_logger().warning("this variable names no setting", variable=name)
    return settings
