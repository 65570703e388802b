import contextlib
import os
import shutil

import pytest

from tests.support import scripted
from tests.support.collector import Collector
from tests.support.server import Server, free_port

KEY = "sk-watched"
MARKUP = ["<think>", "<i>Hm</i>", "</think>", "<img src=x onerror=alert(1)>", " &amp; <b>bold</b>"]


@pytest.fixture(scope="session")
def collector():
    with contextlib.closing(Collector()) as running:
        yield running


@pytest.fixture(scope="session")
def watched(tmp_path_factory, collector, state_dir):
    """A tiny model behind a key, with tracing on."""
    folder, port = tmp_path_factory.mktemp("watched"), free_port()
    scripted.build(folder, scripted.THINKER, MARKUP)
    env = {
        "MINIVLLM_API_KEY": KEY,
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url,
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=blue",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment=test",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    flags = ["--served-model-name", 'a "b"\\c', "--speculation=ngram", f"--grpc-port={port}"]
    with Server("--model", folder, *flags, env=env) as server:
        server.key, server.grpc_port = KEY, port
        server.headers = {"Authorization": f"Bearer {KEY}"}
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def program():
    """.ci/run installs these, and so there a missing one is a failure."""

    def find(name):
        if not (path := shutil.which(name)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")
        return path

    return find
