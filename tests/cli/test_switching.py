"""Other servers' flags, and the commands that need no server: chat, doctor, pull, list, prune."""

import io
import json
import socket
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from minivllm import LLM, SamplingParams
from minivllm.cli.parser import parse
from minivllm.cli.translation import BY_FLAG, unread_variables
from minivllm.settings import Settings, load_settings
from tests.support import gguf_files, tiny
from tests.support.commands import run
from tests.support.server import Server, free_port
from tools import switching_page

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
SECRET = "hunter2hunter2"


def served(line):
    options = parse(["serve", *line.split()])
    notes = options.pop("notes")
    del options["command"]
    return load_settings(Settings, options, {}).model_dump(exclude_unset=True), notes


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tiny.build(tmp_path_factory.mktemp("chat"))
    metadata = {"tokenizer.chat_template": TEMPLATE}
    gguf_files.convert(folder, path := folder.parent / "some.gguf", metadata=metadata)
    return path


def test_a_vllm_command_line(tmp_path):
    settings, notes = served(
        "org/model --max-model-len 8K --max_num_seqs=8 --max-num-batched-tokens 512 "
        "--served-model-name a b --dtype half --kv-cache-dtype auto --gpu-memory-utilization 0.5 "
        '--lora-modules x=/p {"name":"y","path":"/q"} --ssl-certfile /c --ssl-keyfile /k '
        "--enable-auto-tool-choice --tool-call-parser hermes -tp 1"
    )
    assert json.loads(json.dumps(settings, default=str)) == {
        "model": "org/model",
        "max_model_len": 8192,
        "max_batch_size": 8,
        "max_batch_tokens": 512,
        "served_model_name": "a",
        "model_aliases": ["b"],
        "dtype": "fp16",
        "kv_dtype": "auto",
        "kv_cache_fraction": 0.5,
        "adapters": {"x": "/p", "y": "/q"},
        "tls_cert": "/c",
        "tls_key": "/k",
    }
    noted = ["--gpu-memory-utilization", "--enable-auto-tool-choice", "--tool-call-parser", "-tp"]
    assert [note.split()[0] for note in notes] == noted


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-m a.gguf -c 0 -np 4 -ngl 0 -fa on", {"max_batch_size": 4, "device": "cpu"}),
        ("--served-model-name x -fa a.gguf", {"served_model_name": "x"}),
        ("--served-model-name x a.gguf", {"served_model_name": "x"}),
        ("--max-model-len -1 -ctk q8_0 a.gguf", {"kv_dtype": "int8"}),
    ],
)
def test_the_model_is_found_wherever_it_stands(line, expected):
    assert served(line)[0] == {"model": "a.gguf", **expected}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --tensor-parallel-size 2", "--workers"),
        ("m --quantization bitsandbytes", "--precision int8"),
        ("m --kv-cache-dtype fp8", "use one of auto, float16, bfloat16, float32, int8"),
        ("m --max-num-seqs", "needs a value"),
        ("m --lora-modules {}", "NAME=PATH"),
        ("m --model other", "named twice"),
        ("m --dtype half --precision int4", "set only one"),
    ],
)
def test_what_we_lack_is_an_error_that_says_what_to_use(line, message, capsys):
    code, _, err = run(capsys, "serve", *line.split())
    assert code == 1 and message in err and len(err.splitlines()) == 1


def test_the_table_names_real_settings_and_the_manual_has_all_of_it():
    assert {each.to for each in BY_FLAG.values()} - {""} <= Settings.model_fields.keys()
    page = switching_page.PAGE.read_text()
    assert page == switching_page.page() and all(f"`{flag}`" in page for flag in BY_FLAG)
    assert unread_variables({"OLLAMA_HOST": "x"}) == ["OLLAMA_HOST is not read; ours is --port"]


def test_dtype_narrows_floats_and_leaves_codes_alone(tmp_path):
    folder = tiny.build(tmp_path / "model")
    wide = tiny.build(tmp_path / "wide", **gguf_files.WIDE)
    gguf_files.convert(wide, quantized := tmp_path / "q4.gguf", gguf_files.Q4_K_M)

    def precision(model, **settings):
        return LLM(model, **settings)._ring.worker.loaded.main.precision

    assert (precision(folder), precision(folder, dtype="fp16")) == ("fp32", "fp16")
    assert precision(quantized, dtype="fp16") == precision(quantized) != "fp16"


def test_chat_with_no_server_says_what_the_server_says(gguf, capsys, monkeypatch):
    flags = ["--max-model-len", "256", "--served-model-name", "x", "--enable-auto-tool-choice"]
    turns = [{"role": "user", "content": "One"}]
    with Server(str(gguf), *flags, "--log-format=json") as server:
        server.wait_until_ready()
        for _ in range(2):
            body = {"model": "x", "messages": turns, "max_tokens": 5, "temperature": 0}
            turns.append(server.call("/v1/chat/completions", body)[1]["choices"][0]["message"])
            turns.append({"role": "user", "content": "Two"})
        assert "a running minivllm" in run(capsys, "prune", "--dry-run")[2]
        server.settled()
        lines = [json.loads(line) for line in server.log().splitlines() if line.startswith("{")]
    assert "--enable-auto-tool-choice is not needed" in lines[0]["event"]
    line = next(each for each in lines if each["event"] == "request")
    assert {*line} == {
        *("event", "level", "timestamp", "request_id", "reason", "model", "prompt_tokens"),
        *("completion_tokens", "cached_tokens", "first_token_ms", "tokens_per_s", "total_ms"),
    }
    monkeypatch.setattr("sys.stdin", io.StringIO("One\nTwo\n"))
    code, out, _ = run(capsys, "chat", gguf, "--max-tokens=5", "--temperature=0")
    assert (code, out) == (0, "".join(f"{turn['content']}\n" for turn in turns[1::2]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["m", "--port=1"], "--port names a server"), (["--precision=int4"], "needs a MODEL")],
)
def test_chat_ignores_no_flag(flags, message, capsys):
    code, _, err = run(capsys, "chat", *flags)
    assert code == 1 and message in err


def test_doctor_describes_a_start_and_prints_no_key(gguf, capsys):
    flags = [gguf, f"--port={free_port()}", f"--api-key={SECRET}", f"--admin-key={SECRET}2"]
    code, out, err = run(capsys, "doctor", *flags, "--json")
    report = json.loads(out)
    assert (code, report["problems"], report["precision"]) == (0, [], "fp32")
    assert report["backend"].startswith("cpu") and "device = cpu" in report["backend_reason"]
    assert report["memory_limit_bytes"] > 0 and report["torch"] and SECRET not in out + err
    code, out, err = run(capsys, "doctor", *flags)
    assert code == 0 and out.endswith("the server can start\n") and SECRET not in out + err


def test_doctor_lists_every_problem_with_its_fix(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, out, _ = run(capsys, "doctor", tmp_path / "no.gguf", f"--port={port}")
    first, second = (line for line in out.splitlines() if line.startswith("problem"))
    assert code == 1 and "choose another with --port" in first and "there is no file" in second
    code, out, _ = run(capsys, "doctor", "--json", f"--api-key={SECRET} x")
    assert code == 1 and "invalid api_key" in out and SECRET not in out


def test_pull_list_and_prune(gguf, tmp_path, capsys, monkeypatch):
    class Files(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=gguf.parent)

        def log_message(self, *_):
            pass

    state = f"--state-dir={tmp_path}"
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as files:
        Thread(target=files.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{files.server_port}/some.gguf"
        code, _, err = run(capsys, "pull", url, state)
        files.shutdown()
    assert code == 0 and "100%|" in err
    for kept in ("snapshots/mine", "weights/a.packed"):
        (tmp_path / kept).parent.mkdir()
        (tmp_path / kept).write_bytes(bytes(3 << 20))
    listed = [" ".join(line.split()) for line in run(capsys, "list", state)[1].splitlines()]
    assert {f"{url} {gguf.stat().st_size / 1024:.1f} KB", "packed weights 3.0 MB"} <= {*listed}
    assert "would free 3." in run(capsys, "prune", state, "--dry-run")[1]
    assert "freed 3." in run(capsys, "prune", state)[1]
    assert {path.name for path in tmp_path.iterdir()} == {"downloads", "snapshots"}
    assert LLM(url, state_dir=tmp_path).generate("a", SamplingParams(max_tokens=1))[0].token_ids
