"""`minivllm tap`: show, record or replay the messages between the processes."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from minivllm.errors import MinivllmError, SettingsError
from minivllm.settings import Settings, load_settings
from minivllm.tap.flow import Flow, JsonLines
from minivllm.tap.listener import SCAN_INTERVAL, Tap, Tapped, View
from minivllm.tap.perfetto import Perfetto
from minivllm.tap.recording import Recorder, read_recording
from minivllm.tap.replay import RequestCollector, replay
from minivllm.tap.selection import Selection, parse_edges, parse_request_id, parse_type
from minivllm.tap.summary import Summary
from minivllm.tap.timeline import Timelines
from minivllm.utils import host
from minivllm.utils.http_client import Client
from minivllm.utils.process import StopSignal
from minivllm.utils.terminal import print_note
from minivllm.wire.folder import RunFolder, running_ports

SETTINGS = ("config", "host", "port", "api_key", "tls_cert")
NEEDS = {"replay": "read", "url": "replay", "speed": "replay"}
REQUEST_VIEWS = ("timeline", "perfetto", "replay")
VIEWS = ("json", "summary", "record", *REQUEST_VIEWS)
REPLAY_TIMEOUT = 600  # seconds for a whole reply


def run(options: dict[str, Any]) -> int:
    settings = load_settings(Settings, {name: options[name] for name in SETTINGS})
    _check(options)
    selection = Selection(
        list(map(parse_request_id, options["request"])),
        options["prompt"],
        [edge for text in options["edge"] for edge in parse_edges(text)],
        [parse_type(name) for text in options["type"] for name in text.split(",")],
    )
    recorded = read_recording(Path(options["read"])) if options["read"] else None
    requests = RequestCollector(selection.follows)
    # A signal ends a live tap between two messages, so that its files are whole.
    stop = None if recorded else StopSignal()
    deadline = time.monotonic() + (options["seconds"] or math.inf)

    def over() -> bool:
        return bool(stop and stop.received) or time.monotonic() >= deadline

    batches = [recorded] if recorded else _listen(_find_server(settings, over), over)
    try:
        with ExitStack() as cleanup:
            views = [cleanup.enter_context(closing(view)) for view in _views(options, selection)]
            _show(batches, selection, views + [requests] * options["replay"])
    except BrokenPipeError:
        raise
    except OSError as error:
        raise MinivllmError(f"the tap cannot go on: {error.strerror}") from None
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
        if not recorded:
            raise
        message = f"{options['read']} has a message that is not ours: {error!r}"
        raise MinivllmError(message) from None
    if options["replay"]:
        return _replay(requests, settings, options)
    return 130 if stop and stop.received else 0


def _check(options: dict[str, Any]) -> None:
    for flag, needed in NEEDS.items():
        if options[flag] and not options[needed]:
            raise SettingsError(f"--{flag} needs --{needed}")
    if options["seconds"] and options["read"]:
        raise SettingsError("--seconds is for a live tap, not for --read")
    for flag in REQUEST_VIEWS:
        if options[flag] and (options["edge"] or options["type"]):
            raise SettingsError(f"--{flag} needs every edge and type; filter it by request")


def _views(options: dict[str, Any], selection: Selection) -> Iterator[View]:
    if options["record"]:
        yield Recorder(Path(options["record"]))
    if options["perfetto"]:
        yield Perfetto(Path(options["perfetto"]), selection.follows)
    if options["summary"]:
        yield Summary()
    if options["timeline"]:
        yield Timelines(selection.follows)
    if options["json"]:
        yield JsonLines()
    elif options["all"] or not any(options[name] for name in VIEWS):
        yield Flow(selection, options["all"])


def _find_server(settings: Settings, over: Callable[[], bool]) -> RunFolder:
    port = settings.port
    ports = running_ports()
    if "port" not in settings.model_fields_set:
        if not ports:
            print_note("waiting for a server")
        while not (ports or over()):
            time.sleep(SCAN_INTERVAL)
            ports = running_ports()
        if len(ports) > 1 and port not in ports:
            raise SettingsError(f"servers run on the ports {ports}; choose one with --port")
        port = ports[0] if len(ports) == 1 else port
    print_note(f"{'tapping the' if port in ports else 'waiting for a'} server on port {port}")
    return RunFolder(port)


def _listen(folder: RunFolder, over: Callable[[], bool]) -> Iterator[list[Tapped]]:
    host.never_preempt()
    with closing(Tap(folder)) as tap:
        while not over():
            yield tap.take()
        yield tap.take(last=True)


def _show(batches: Iterable[Iterable[Tapped]], selection: Selection, views: list[View]) -> None:
    missed = Counter[str]()  # since each sender's last message that was passed on
    for batch in batches:
        for tapped in batch:
            if tapped.dropped:
                print_note(f"dropped {tapped.dropped} from {tapped.sender}")
                missed[tapped.sender] += tapped.dropped
            if selection.admits(tapped):
                tapped.dropped = missed.pop(tapped.sender, 0)
                for view in views:
                    view.see(tapped)
        for view in views:
            view.flush()


def _replay(requests: RequestCollector, settings: Settings, options: dict[str, Any]) -> int:
    if not requests.found:
        raise MinivllmError(f"{options['read']} has no request to replay")
    host.allow_many_files()
    own_cert = None if options["url"] else settings.tls_cert
    client = Client(options["url"] or settings.url, settings.client_key, REPLAY_TIMEOUT, own_cert)
    asyncio.run(client.call("GET", "/v1/models"))
    verdicts = asyncio.run(replay(client, list(requests.found.values()), options["speed"] or 1))
    print_note(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return int(bool(verdicts["different"] or verdicts["failed"]))
