"""`admin`, `chat` and the tap's replay, against a stand-in for a server."""

import io
import json
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.commands import run
from tests.support.server import BIN, ROOT, free_port

WORD = {"token": "Hi", "index": 0, "finish_reason": None}
END = {"token": "!", "index": 1, "finish_reason": "stop"}
ERROR = {"error": {"message": "too busy", "code": "overloaded"}}


class Handler(BaseHTTPRequestHandler):
    """A reply is a status with bytes, or with events. None among those waits for the client."""

    def do_GET(self):
        self.send(200, b"{}")

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send(*self.server.replies.pop(0))

    def send(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        if isinstance(content, bytes):
            return self.wfile.write(content)
        for event in content:
            if event is None:
                return self.rfile.read(1)
            self.wfile.write(f": keep-alive\n\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.replies = [], []
        server.flag = f"--url=http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_no_proxy_is_used(mock, capsys, monkeypatch):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    assert run(capsys, "admin", "status", mock.flag) == (0, "{}\n", "")


def test_a_server_that_is_not_there(capsys):
    url = f"http://127.0.0.1:{free_port()}"
    message = f"no good answer from {url} (Connection refused); is `minivllm serve` running?"
    assert run(capsys, "admin", "status", "--url", url) == (1, "", f"minivllm: {message}\n")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((503, json.dumps(ERROR).encode()), "minivllm: too busy\n"),
        ((200, [WORD, ERROR]), "minivllm: too busy\n"),
        ((200, [WORD]), "(the reply was cut off)"),
        ((404, b"<html>"), "is `minivllm serve` running?"),
    ],
)
def test_a_failed_turn_is_reported_and_forgotten(mock, reply, message, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("One\nTwo\n"))
    mock.replies += [reply, (200, [WORD, END])]
    code, out, err = run(capsys, "chat", mock.flag)
    assert code == 1 and out.endswith("Hi!\n") and message in err
    assert mock.bodies[1]["messages"] == [{"role": "user", "content": "Two"}]


def test_ctrl_c_ends_a_reply_and_keeps_its_text(mock):
    mock.replies += [(200, [WORD, None]), (200, [END])]
    options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell's background process inherits an ignored SIGINT.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([BIN / "minivllm", "chat", mock.flag], bufsize=0, **options) as chat:
        chat.stdin.write(b"One\nTwo\n")
        assert chat.stdout.read(2) == b"Hi"
        chat.send_signal(signal.SIGINT)
        assert (*chat.communicate(), chat.returncode) == (b"\n!\n", b"", 0)
    assert [turn["content"] for turn in mock.bodies[1]["messages"]] == ["One", "Hi", "Two"]


@pytest.mark.parametrize(
    ("reply", "detail"),
    [((503, json.dumps(ERROR).encode()), "503: too busy"), ((200, [None]), "no whole reply")],
)
def test_a_replay_says_why_a_request_failed(mock, reply, detail, capsys, monkeypatch):
    monkeypatch.setattr("minivllm.cli.tap.REPLAY_TIMEOUT", 2)
    mock.replies.append(reply)
    flags = ["--replay", "--prompt=my dog likes", mock.flag]
    code, out, err = run(capsys, "tap", "--read", ROOT / "tests/samples/tap-v1.tap", *flags)
    assert (code, err) == (1, "1 failed\n") and detail in out
