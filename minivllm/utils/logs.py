"""structlog, set up the same way in every process."""

import atexit
import functools
import logging
import re
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from minivllm.utils.output import LineWriter, honchos_pipe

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
    renderers: list[Processor] = [_as_sentence, _escape, console]
    if style == "json":
        as_json = structlog.processors.JSONRenderer()
        renderers = [_without_sentence, structlog.processors.format_exc_info, as_json]
    stamp = structlog.processors.TimeStamper("iso" if style == "json" else "%H:%M:%S", utc=False)
    structlog.configure(
        processors=[structlog.processors.add_log_level, stamp, *renderers],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _stderr(),
    )


def route_library_logs() -> None:
    """Send the warnings of uvicorn and other libraries through structlog too."""
    logging.basicConfig(level=logging.WARNING, handlers=[_Bridge()], force=True)


def flush_logs() -> None:
    """Let a slow reader have the last lines. Call it before `os._exit`."""
    _stderr().flush()


@functools.cache
def _stderr() -> "_Stderr":
    atexit.register(flush_logs)
    return _Stderr()


def _report_loss(lines: int) -> None:
    log.warning("the log was not being read, so lines were dropped", lines=lines)


def _as_sentence(_: Any, __: str, event: EventDict) -> EventDict:
    """An event may bring a `sentence`, which a person reads faster than its fields."""
    if "sentence" not in event:
        return event
    return {"timestamp": event["timestamp"], "level": event["level"], "event": event["sentence"]}


def _without_sentence(_: Any, __: str, event: EventDict) -> EventDict:
    event.pop("sentence", None)
    return event


def _escape(_: Any, __: str, event: EventDict) -> EventDict:
    return {key: printable(v) if isinstance(v, str) else v for key, v in event.items()}


class _Stderr:
    def __init__(self) -> None:
        self._writer = LineWriter(_report_loss, honchos_pipe())
        self.flush = self._writer.flush

    def msg(self, line: str) -> None:
        self._writer.write(sys.stderr, line + "\n")

    debug = info = warning = error = critical = exception = msg


class _Bridge(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        structlog.get_logger().log(level, record.getMessage().strip(), exc_info=record.exc_info)
