"""Every view, on a recording that the first release with recordings made. Never make it anew."""

import asyncio
import io
import itertools
import json
from collections import Counter

import msgpack
import pytest

from minivllm.tap.listener import Tapped
from minivllm.tap.recording import Recorder, read_recording
from minivllm.tap.replay import Recorded, as_call, replay
from minivllm.wire.messages import PoolingOptions
from tests.support.commands import run
from tests.support.server import ROOT

SAMPLE = ROOT / "tests/samples/tap-v1.tap"
COUNT = 91


@pytest.fixture
def tap(capsys):
    def show(*flags, file=SAMPLE):
        code, out, err = run(capsys, "tap", "--read", file, *flags)
        assert (code, err) == (0, "")
        return [json.loads(line) for line in out.splitlines()] if "--json" in flags else out

    return show


def test_version_1_opens_whole():
    messages = [tapped.message for tapped in read_recording(SAMPLE)]
    assert len(messages) == COUNT
    calls = [as_call(each) for each in messages if type(each).__name__ == "Request"]
    assert (calls[0][1]["prompt"], calls[0][1]["seed"]) == (["My dog likes"], 1)
    assert (calls[1][0], calls[1][1]["tool_choice"]) == ("/chat", "required")


def test_version_2_opens_whole(tap):
    file = ROOT / "tests/samples/tap-v2.tap"
    assert next(msgpack.Unpacker(io.BytesIO(file.read_bytes())))["version"] == 2
    messages = [tapped.message for tapped in read_recording(file)]
    assert len(messages) == 40
    requests = [each for each in messages if type(each).__name__ == "Request"]
    assert [each.pooling for each in requests] == [None, None, PoolingOptions(4), None]
    path, body = as_call(requests[0])
    assert (path, body["prompt"], body["temperature"]) == ("/generate", ["My dog likes"], 0.5)
    assert tap("--timeline", file=file).count("req-") == 4


def test_an_embedding_of_version_1_replays_as_one_and_so_does_its_copy(tmp_path, capsys):
    class Client:
        async def call(self, method, path, body):
            calls.append((path, body["input"], body["dimensions"]))

    old, calls = ROOT / "tests/samples/release-1/session.tap", []
    run(capsys, "tap", "--read", old, "--record", copy := tmp_path / "copy")
    for file in (old, copy):
        requests = [each.message for each in read_recording(file) if each.type == "Request"]
        [request] = [each for each in requests if each.pooling]
        assert request.pooling == PoolingOptions(4) and len(requests) > 1
        asyncio.run(replay(Client(), [Recorded(0, request)], 1))
    assert calls == [("/embeddings", request.prompts, 4)] * 2


def test_filters(tap):
    everything = tap("--json")
    assert set(everything[0]) == {"time", "from", "to", "type", "body"}
    kinds = {each["type"] for each in tap("--json", "--type=step,DELTAS")}
    assert kinds == {"Step", "Deltas"}
    for edge in ("worker:scheduler", "Worker-0 -> *", "worker-0.1:"):
        assert tap("--json", "--edge", edge) == [e for e in everything if e["from"] == "worker-0.1"]
    assert tap("--json", "--edge=worker-1") == []
    assert {(e["from"], e["to"]) for e in tap("--json", "--edge=frontend")} == {
        ("frontend", "tokenizer"),
        ("detokenizer", "frontend"),
    }
    chat = tap("--json", "--prompt=CAFÉ")
    name = chat[0]["body"]["id"]
    assert chat == [each for each in everything if name in json.dumps(each)]
    assert chat == tap("--json", "--request", name[4:10].upper())


def test_the_flow_is_coloured_only_on_demand_and_text_stays_text(tap, monkeypatch):
    plain = tap()
    assert "\x1b" not in plain and "Heartbeat" not in plain and "Heartbeat" in tap("--all")
    assert "'My dog likes'" in plain and " length]" in plain
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[36m   frontend\x1b[0m" in tap() and "\x1b[2J" not in tap()


def test_timelines(tap):
    outcomes = [line.split()[2] for line in tap("--timeline").splitlines() if "req-" in line]
    assert outcomes == ["length", "length", "context_length_exceeded", "length", "aborted"]
    _, *rows = tap("--timeline", "--prompt=likes").strip().splitlines()
    places = [" ".join(row.split()[2:4]) for row in rows]
    assert places[:2] == ["tokenizer tokenize", "scheduler queue"] and len(places) == 7
    assert "tokens=3 steps=3" in rows[4]


def test_the_summary_counts_every_message(tap):
    rows = [line.split() for line in tap("--summary").splitlines()[2:-1]]
    expected = Counter((each["from"], each["to"], each["type"]) for each in tap("--json"))
    assert {tuple(row[:3]): int(row[3]) for row in rows} == expected


def test_the_perfetto_file_has_a_slice_for_each_step_and_none_overlap(tap, tmp_path):
    tap("--perfetto", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())
    slices = sorted((e["tid"], e["ts"], e["dur"], e["pid"]) for e in events if e["ph"] == "X")
    assert sum(pid == 1 for *_, pid in slices) == len(tap("--json", "--type=StepResult"))
    assert len({track for track, *_, pid in slices if pid == 3}) == 6
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in itertools.pairwise(slices))


def test_a_filtered_copy_remembers_what_was_dropped(tmp_path, capsys):
    recorder, messages = Recorder(source := tmp_path / "a"), list(read_recording(SAMPLE))
    next(each for each in messages if each.type == "Stats").dropped = 5
    list(map(recorder.see, messages))
    recorder.close()
    run(capsys, "tap", "--read", source, "--type=Step", "--record", tmp_path / "b")
    assert run(capsys, "tap", "--read", tmp_path / "b")[2] == "dropped 5 from scheduler\n"


def test_a_recording_whose_writer_was_killed(tmp_path, capsys):
    (file := tmp_path / "cut").write_bytes(SAMPLE.read_bytes()[:-9])
    code, out, err = run(capsys, "tap", "--read", file, "--json")
    assert (code, len(out.splitlines())) == (0, COUNT - 1) and "ends within a message" in err


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a recording"),
        (b'{"time": 1}', "not a recording"),
        (b"\xdd\xff\xff\xff\xff", "not a recording"),
        (msgpack.packb({"format": "minivllm-tap", "version": 3}), "has version 3"),
        (SAMPLE.read_bytes().replace(b"likes", b"hates"), "damaged after byte"),
    ],
    ids=range(5),
)
def test_other_files_are_refused(data, cause, tmp_path, capsys):
    (file := tmp_path / "file").write_bytes(data)
    code, _, err = run(capsys, "tap", "--read", file)
    assert code == 1 and cause in err


def test_a_message_that_we_never_sent(tmp_path, capsys):
    recorder = Recorder(tmp_path / "odd")
    recorder.see(Tapped(1.0, "a", "b", 0, "Step", msgpack.packb({"@": "Step"})))
    recorder.close()
    assert "not ours" in run(capsys, "tap", "--read", tmp_path / "odd", "--timeline")[2]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--type=Stepp"], "did you mean Step?"),
        (["--edge=front:back"], "--edge takes"),
        (["--request=dog"], "--request takes"),
        (["--timeline", "--type=Step"], "needs every edge and type"),
        (["--speed=2"], "needs --replay"),
        (["--seconds=1"], "for a live tap"),
        (["--record", SAMPLE], "File exists"),
        (["--replay", "--prompt=absent"], "no request to replay"),
    ],
)
def test_flags_that_cannot_work(flags, cause, capsys):
    code, _, err = run(capsys, "tap", "--read", SAMPLE, *flags)
    assert code == 1 and cause in err
