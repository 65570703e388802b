"""What release 1 offered and wrote. `samples/release-1` came from it: never make that anew."""

import json
import shutil
import tomllib

import msgpack
import msgspec
import pytest

from minivllm import LLM
from minivllm.settings import Settings, load_settings
from minivllm.tap.recording import read_recording
from minivllm.wire import codec
from tests.support import surface
from tests.support.commands import run
from tests.support.engine import change, greedy
from tests.support.server import ROOT

SAMPLES = ROOT / "tests/samples/release-1"
RELEASED = surface.read(SAMPLES / "surface.json")
MIGRATED = {"Request": {"embed", "dimensions"}}  # to `pooling`, when a recording is read


def test_every_export_takes_its_arguments_in_their_order():
    exports = surface.exports()
    assert set(RELEASED["exports"]["SamplingParams"]) <= set(exports.pop("SamplingParams"))
    for name in RELEASED["exports"].keys() - {"SamplingParams"}:
        assert exports[name][: len(RELEASED["exports"][name])] == RELEASED["exports"][name]


def test_every_flag_and_setting_remains():
    assert set(RELEASED["flags"]) <= set(surface.flags())
    defaults = RELEASED["settings"] | {"speculation": "auto"}  # which changes no token
    assert {name: surface.settings()[name] for name in defaults} == defaults


def test_every_route_metric_and_statistic_remains(server):
    server.generate("a", max_tokens=1)
    assert set(RELEASED["routes"]) <= set(surface.routes(server))
    assert set(RELEASED["metrics"]) <= set(surface.metrics(server))
    assert set(RELEASED["stats"]) <= surface.paths_in(server.stats())


def test_every_message_and_field_keeps_its_wire_name():
    kinds = {name: kind for kind, name in codec.WIRE_NAMES.items()}
    for name, fields in RELEASED["messages"].items():
        blank = kinds[name](*[None] * len(msgspec.structs.fields(kinds[name])))
        lost = set(fields) - set(msgpack.unpackb(codec.encode(blank)))
        assert lost == MIGRATED.get(name, set()), name


def test_the_recording_opens_whole():
    """A message that is decoded and sent again has every value that it had."""

    def contains(new, old):
        if isinstance(old, dict):
            return all(contains(new[key], value) for key, value in old.items())
        if isinstance(old, list):
            return all(contains(*pair) for pair in zip(new, old, strict=True))
        return new == old

    recording = list(read_recording(SAMPLES / "session.tap"))
    assert len(recording) == 280
    with (SAMPLES / "session.tap").open("rb") as file:
        _, *records = msgpack.Unpacker(file)
    for tapped, (*_, frame, _) in zip(recording, records, strict=True):
        again = msgpack.unpackb(codec.encode(tapped.message))
        if tapped.type == "Request":
            pooling = again.pop("pooling")
            again |= {"embed": pooling is not None, "dimensions": pooling and pooling["dimensions"]}
        assert contains(again, msgpack.unpackb(frame)), tapped.type


def test_the_config_file_opens_whole():
    written = tomllib.loads((SAMPLES / "config.toml").read_text())
    settings = load_settings(Settings, {"config": SAMPLES / "config.toml"})
    assert written.pop("version") == 1 and written.keys() == RELEASED["settings"].keys() | {
        "state_dir"
    }
    from_environment = {"state_dir", "device", "threads"}  # conftest.py sets these
    loaded = settings.model_dump(mode="json", exclude_unset=True, exclude=from_environment)
    assert loaded == {name: written[name] for name in written.keys() - from_environment}


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("name", ["reference", "cpu-256", "cpu-512"])
def test_the_snapshot_is_restored_and_gives_the_computed_answer(backend, name, state_dir):
    (state_dir / "snapshots").mkdir(parents=True, exist_ok=True)
    shutil.copy(SAMPLES / f"{name}.kv", state_dir / "snapshots")
    cold, warm = (LLM(SAMPLES / "model", backend=backend) for _ in range(2))
    assert change(warm, "load", name=name).content["tokens"] == 64
    computed, restored = (
        llm.generate(list(range(3, 73)), greedy(4, logprobs=0))[0] for llm in (cold, warm)
    )
    assert (computed.cached_tokens, restored.cached_tokens) == (0, 64)
    expected = [each.logprob for each in computed.logprobs]
    tolerance = 1e-5 if backend == "reference" else 0
    assert [each.logprob for each in restored.logprobs] == pytest.approx(expected, 0, tolerance)


def test_the_batch_output_is_resumed_and_a_new_one_has_its_fields(tmp_path, capsys, monkeypatch):
    def batch(output):
        code, _, shown = run(capsys, "batch", "batch-in.jsonl", tmp_path / output, "--model=model")
        records = [json.loads(line) for line in (tmp_path / output).read_text().splitlines()]
        return code, shown, sorted(records, key=lambda record: record["line"])

    def fields(record):
        return {path for path in surface.paths_in(record) if "top_logprobs[]" not in path}

    monkeypatch.chdir(SAMPLES)
    shutil.copy("batch-out.jsonl", tmp_path / "old")
    code, shown, old = batch("old")
    assert code == 0 and "4 of 4 rows are done (4 from an earlier run)" in shown
    for before, now in zip(old, batch("new")[2], strict=True):
        assert fields(before) <= fields(now) and before["digest"] == now["digest"]


def test_bench_writes_every_field_of_its_json(server, capsys):
    flags = ["--rounds=1", "--requests=2", "--prompt-tokens=4", "--output-tokens=4", "--json"]
    old, new = (
        surface.read(SAMPLES / "bench.json"),
        json.loads(run(capsys, "bench", server.port, *flags)[1]),
    )
    assert old["version"] == new["version"] and surface.paths_in(old) <= surface.paths_in(new)
