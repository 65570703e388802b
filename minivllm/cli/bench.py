"""`minivllm bench`: measure servers side by side."""

import asyncio
import itertools
import json
import os
import re
import sys
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from minivllm import __version__
from minivllm.bench.client import BenchClient
from minivllm.bench.figures import Figures, caveats, print_figures, summarize
from minivllm.bench.load import PRESETS, Round, Target, Workload, run_round
from minivllm.errors import MinivllmError, SettingsError
from minivllm.settings import Settings, load_settings
from minivllm.utils import host
from minivllm.utils.logs import printable
from minivllm.utils.terminal import print_note

JSON_VERSION = 1
MAX_TOKENS = 10**8  # of one round's prompts, which are made beforehand
SETTLE = 0.3  # seconds for the previous server to fall idle


def run(options: dict[str, Any]) -> int:
    workloads = _workloads(options)
    _check_outputs(options["json"], options["plot"])
    host.allow_many_files()
    results = asyncio.run(_measure(options, workloads))
    if options["json"] != "-":
        print_figures(results)
    for line in (line for each in results for line in caveats(each)):
        print_note(line)
    _write(results, options["json"], options["plot"])
    return int(any(each.errors for each in results))


def _workloads(options: dict[str, Any]) -> list[Workload]:
    """Apply the flags to the presets. Several concurrencies or rates make a sweep."""
    given = {f.name: options[f.name] for f in fields(Workload) if options.get(f.name) is not None}
    loads = list(itertools.product(given.pop("concurrency", [None]), given.pop("rate", [None])))
    found = []
    for base in [PRESETS[name] for name in options["workload"]] or [Workload()]:
        for clients, rate in loads:
            each = replace(base, **given)
            if clients or rate:
                enough = max(2 * (clients or 1), 32 if rate else 4)
                count = given.get("requests", enough)
                each = replace(each, concurrency=clients, rate=rate, requests=count)
            if each.requests * (each.shared_prefix + each.prompt_tokens[1]) > MAX_TOKENS:
                raise SettingsError(f"a round's prompts may have {MAX_TOKENS:,} tokens at most")
            found.append(each)
    return found


async def _targets(options: dict[str, Any]) -> list[Target]:
    servers = options["servers"]
    keys = options["api_key"]
    own_cert = None
    if not servers:  # the settings' key is for the settings' server alone
        settings = load_settings(Settings, {"config": options["config"]})
        servers = [settings.url]
        own_cert = settings.tls_cert
        keys = keys or [settings.client_key]
    elif options["config"]:
        raise SettingsError("--config names the server, so give it or a URL, not both")
    targets = []
    keys = _per_server(keys, servers, "--api-key")
    models = _per_server(options["model"], servers, "--model")
    for server, key, model in zip(servers, keys, models, strict=True):
        named = re.fullmatch("([^=/]+)=(.*)", server)
        name, base = named.groups() if named else ("", server)
        base = host.url("127.0.0.1", int(base)) if base.isdecimal() else base
        client = BenchClient(
            base if "://" in base else f"http://{base}", key, options["timeout"], own_cert
        )
        model = model or await _first_model(client)
        targets.append(Target(name or client.url.netloc, client, model))
    if len({target.name for target in targets}) < len(targets):
        raise SettingsError("two servers have one name; give each as NAME=URL")
    return targets


def _per_server(values: list[str | None], servers: list[str], flag: str) -> list[str | None]:
    if len(values) not in (0, 1, len(servers)):
        raise SettingsError(f"give {flag} once, or once for each of the {len(servers)} servers")
    return values if len(values) > 1 else (values or [None]) * len(servers)


async def _first_model(client: BenchClient) -> str:
    try:
        return str((await client.call("GET", "/v1/models"))["data"][0]["id"])
    except (LookupError, TypeError):
        raise MinivllmError(f"{client.base} lists no model; name one with --model") from None
    except MinivllmError as error:
        raise MinivllmError(f"cannot list the models of {client.base}: {error}") from None


async def _measure(options: dict[str, Any], workloads: list[Workload]) -> list[Figures]:
    """The servers take turns on the same prompts, so that a drifting machine favours none."""
    targets = await _targets(options)
    results: list[Figures] = []
    total = options["rounds"] * len(targets) * sum(each.requests for each in workloads)
    bar = tqdm(total=total, unit="request", smoothing=0, mininterval=1, disable=None, leave=False)
    with bar:
        for target in targets:
            await _warm_up(target, workloads[0])
        for workload in workloads:
            rounds: dict[Target, list[Round]] = {target: [] for target in targets}
            for number in range(options["rounds"]):
                bodies = workload.bodies()
                for target in targets[:: -1 if number % 2 else 1]:
                    bar.set_description(printable(f"{workload.title} on {target.name}"))
                    await asyncio.sleep(SETTLE)
                    rounds[target].append(await run_round(target, workload, bodies, bar.update))
            results += [summarize(t.name, workload, rounds[t], rounds[targets[0]]) for t in rounds]
    return results


async def _warm_up(target: Target, like: Workload) -> None:
    small = replace(like, concurrency=4, rate=None, requests=4, shared_prefix=0)
    small = replace(small, prompt_tokens=(16, 64), output_tokens=(8, 8))
    replies = (await run_round(target, small, small.bodies(), lambda: None)).requests
    if all(each.error for each in replies):
        hint = "; --form text or chat may suit it" if like.form == "ids" else ""
        raise MinivllmError(f"{target.name} failed the warm-up with {replies[0].error}{hint}")


def _check_outputs(json_file: str | None, plot_file: str | None) -> None:
    """Refuse a file that cannot be written, before the minutes of measuring."""
    if plot_file:
        host.require_extra("plot", "--plot")
        if Path(plot_file).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise SettingsError("--plot takes a name that ends in .png, .svg or .pdf")
    for path in (Path(name) for name in (json_file, plot_file) if name not in (None, "-") and name):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SettingsError(f"cannot write {path}")


def _write(results: list[Figures], json_file: str | None, plot_file: str | None) -> None:
    header = {"version": JSON_VERSION, "minivllm": __version__}
    text = json.dumps(header | {"results": [*map(asdict, results)]}, indent=1) + "\n"
    try:
        if json_file:
            (sys.stdout.write if json_file == "-" else Path(json_file).write_text)(text)
        if plot_file:
            from minivllm.bench.plot import plot

            plot(results, Path(plot_file))
    except OSError as error:
        raise MinivllmError(f"cannot write {error.filename}: {error.strerror}") from None
