"""structlog, set up the same way in every process."""

import contextlib
import logging
import re
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")

log = structlog.get_logger()


def printable(text: str, keep: str = "") -> str:
    """Escape the characters that could drive a terminal or forge a line."""
    return _CONTROLS.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def configure_logs(level: str, style: str) -> None:
    console = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(),
        sort_keys=False,
        pad_level=False,
        pad_event_to=0,
        # The default formatter prints local variables, which can hold prompts and HF_TOKEN.
        exception_formatter=structlog.dev.plain_traceback,
    )
    renderers: list[Processor] = [_escape, console]
    if style == "json":
        renderers = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    stamp = structlog.processors.TimeStamper("iso" if style == "json" else "%H:%M:%S", utc=False)
    structlog.configure(
        processors=[structlog.processors.add_log_level, stamp, *renderers],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
    )


def route_library_logs() -> None:
    """Send the warnings of uvicorn and other libraries through structlog too."""
    logging.basicConfig(level=logging.WARNING, handlers=[_Bridge()], force=True)


def _escape(_: Any, __: str, event: EventDict) -> EventDict:
    return {key: printable(v) if isinstance(v, str) else v for key, v in event.items()}


class _Stderr:
    def msg(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a stage must still clean up after its parent dies
            sys.stderr.write(line + "\n")
            sys.stderr.flush()

    debug = info = warning = error = critical = exception = msg


class _Bridge(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        structlog.get_logger().log(level, record.getMessage().strip(), exc_info=record.exc_info)
