import json
import re
import shutil
import subprocess
from urllib.parse import urlencode

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from minivllm.frontend.metrics import Metrics
from minivllm.wire.messages import Stats
from tests.support.engine import ready_gateway
from tests.support.server import ROOT, Client, eventually, free_port

ASK = {"prompt": list(range(5, 75)), "max_tokens": 6, "ignore_eos": True}


def text_of(server):
    with server.open("/metrics") as response:
        return response.read().decode()


def samples(text):
    """By name, followed by the values of the labels besides the model's."""
    found = {}
    for sample in (s for family in text_string_to_metric_families(text) for s in family.samples):
        labels = [value for name, value in sample.labels.items() if name != "model_name"]
        key = " ".join([sample.name.removeprefix("minivllm:"), *labels])
        assert key not in found
        found[key] = sample.value
    return found


def rise(server, act):
    server.settled()
    before = samples(text_of(server))
    act()
    server.settled()
    return {name: value - before.get(name, 0) for name, value in samples(text_of(server)).items()}


def test_the_counts_are_those_of_the_replies(watched):
    replies = []
    rose = rise(watched, lambda: replies.extend(watched.generate(**ASK, n=n) for n in (1, 2)))
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [6, 12]
    expected = {
        "prompt_tokens_total": 140,
        "generation_tokens_total": 18,
        "request_success_total length": 3,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 15,
        "e2e_request_latency_seconds_bucket +Inf": 2,
        "request_queue_time_seconds_count": 3,
        "request_generation_tokens_sum": 18,
        "request_generation_tokens_bucket 8.0": 1,
        "prefix_cache_queries_total": 210,
        "prefix_cache_hits_total": 128,
        "prefill_tokens_total": 82,
        "num_requests_running": 0,
    }
    assert {name: rose[name] for name in expected} == expected
    assert 0 < rose["time_to_first_token_seconds_sum"] < rose["e2e_request_latency_seconds_sum"]
    assert 12 >= rose["batch_size_count"] > 0 and rose["iteration_tokens_sum"] >= 82 + 15
    [line] = [line for line in watched.log().splitlines() if replies[0]["id"] in line]
    assert re.search(r"first token \d+ ms, [\d.]+ tokens/s, total \d+ ms", line)


def test_each_error_is_counted_once_by_its_code(watched):
    def misbehave():
        watched.call("/generate", b"{")
        watched.call("/generate", ASK | {"max_tokens": 9999})
        watched.call("/nowhere")
        assert watched.call("/metrics", headers={"Authorization": ""})[0] == 401
        watched.call("/health", headers={"Origin": "http://a.example"}, method="OPTIONS")
        next(stream := watched.stream([5], max_tokens=2000, ignore_eos=True, n=16))
        stream.close()

    rose = rise(watched, misbehave)
    errors = {name.split()[1]: n for name, n in rose.items() if "errors_total" in name and n}
    codes = ["invalid_json", "context_length_exceeded", "not_found", "invalid_api_key"]
    assert errors == dict.fromkeys([*codes, "origin_not_allowed", "disconnected"], 1)


def test_gpus_and_the_two_workers_of_an_id_during_a_swap(watched):
    figures, gateway = watched.stats(), ready_gateway()
    memory = {"gpu": 1, "used_bytes": 7, "tensor_bytes": 5, "total_bytes": 9}
    [worker] = figures["workers"]
    figures["workers"] = [
        worker | {"gpu_memory": memory, "status": s} for s in ("ready", "loading")
    ]
    gateway.handle(Stats(True, figures, {}, [[0, 3]]))
    found = samples(generate_latest(Metrics(gateway, gateway.keys.unnamed)).decode())
    names = (
        "gpu_memory_used_bytes 1 0",
        "worker_up 0",
        "workers loading",
        "worker_restarts_total 0",
    )
    assert [found[name] for name in names] == [7, 1, 1, 3]


def test_there_are_metrics_while_the_model_loads():
    gateway = ready_gateway()
    gateway.ready.clear()
    assert samples(generate_latest(Metrics(gateway, gateway.keys.unnamed)).decode())["healthy"] == 0


def test_promtool_minds_only_the_colon(watched, program):
    command = [program("promtool"), "check", "metrics"]
    checked = subprocess.run(command, input=text_of(watched), capture_output=True, text=True)
    complaints = {line.partition(" ")[2] for line in checked.stderr.splitlines()}
    assert complaints == {"metric names should not contain ':'"}


@pytest.fixture
def prometheus(watched, program, tmp_path):
    config = (ROOT / "configs/prometheus.yml").read_text()
    config = config.replace(":3000", f":{watched.port}").replace(" 5s", " 200ms")
    (tmp_path / "prometheus.yml").write_text(config)
    (tmp_path / "minivllm-api-key").write_text(watched.key + "\n")
    client = Client(free_port())
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command.append(f"--web.listen-address=127.0.0.1:{client.port}")

    def query(expression):
        try:
            with client.open(f"/api/v1/query?{urlencode({'query': expression})}") as response:
                return response.status == 200 and json.load(response)["data"]["result"]
        except ConnectionError:
            return False

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        yield query
        process.kill()
    shutil.rmtree(tmp_path / "data")


def test_prometheus_scrapes_with_the_example_and_fills_the_dashboard(watched, prometheus):
    eventually(lambda: prometheus("count_over_time(minivllm:healthy[1m]) > 1"))
    [found] = prometheus("minivllm:generation_tokens_total")
    assert found["metric"]["model_name"] == 'a "b"\\c'
    assert float(found["value"][1]) == samples(text_of(watched))["generation_tokens_total"]
    dashboard = json.loads((ROOT / "configs/grafana-dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$model", ".*").replace("$instance", ".*")
            result = prometheus(query.replace("$__rate_interval", "1m"))
            assert result == [] if "gpu" in query else result, query
