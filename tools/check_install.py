"""Install minivllm into a clean environment, and use it from another folder.

    python tools/check_install.py [wheel | git] [CHAT_MODEL.gguf]

It needs only the standard library. `git` installs the last commit, by a file:// URL.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROMPT, EXPECTED = "The capital of France is", " Paris"


def output(*command: str | Path, cwd: Path) -> str:
    return subprocess.run(command, cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout


def sources() -> list[str]:
    listed = output("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines()
    return [name for name in listed if (ROOT / name).exists()]


def build_wheel(pip: Path, folder: Path) -> Path:
    """From a copy, since setuptools would pack whatever an earlier build has left."""
    for name in sources():
        (copy := folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy)
    output(pip, "wheel", "--no-deps", "./source", cwd=folder)
    shutil.rmtree(folder / "source")
    return next(folder.glob("minivllm-*.whl"))


def expect(holds: object, what: str) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {what}", flush=True)
    if not holds:
        sys.exit(1)


def check_files(environment: Path) -> None:
    site = next(environment.glob("lib/*/site-packages"))
    missing = [n for n in sources() if n.startswith("minivllm/") and not (site / n).exists()]
    expect(not missing, f"every file of the package is installed {missing or ''}")


def check_extras(program: Path, folder: Path) -> None:
    needs = {
        "ray": ["serve", "--launcher=ray", f"--port={free_port()}"],
        "grpc": ["serve", f"--grpc-port={free_port()}", f"--port={free_port()}"],
        "plot": ["bench", str(free_port()), "--plot=plot.png"],
    }
    for extra, arguments in needs.items():
        ended = subprocess.run([program, *arguments], cwd=folder, text=True, capture_output=True)
        explained = ended.returncode == 1 and f"pip install 'minivllm[{extra}]'" in ended.stderr
        expect(explained, ended.stderr.strip())


@contextlib.contextmanager
def serving(program: Path, folder: Path, *flags: str | Path) -> Iterator[Callable[..., bytes]]:
    def ask(path: str, body: object = None) -> bytes:
        data = json.dumps(body).encode() if body else None
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", data, 60) as reply:
            return bytes(reply.read())

    port = free_port()
    command = [program, "serve", *flags, f"--port={port}"]
    with (log := folder / "log").open("w") as file:
        server = subprocess.Popen(command, cwd=folder, stdout=file)
    try:
        while "is ready at" not in log.read_text() and server.poll() is None:
            time.sleep(0.2)
        expect(server.poll() is None, f"serve starts{log.read_text() * bool(server.poll())}")
        yield ask
    finally:
        server.terminate()
    expect(server.wait() == 0, "it stops cleanly")


def check_server(program: Path, folder: Path) -> None:
    with serving(program, folder) as ask:
        body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0}
        text = json.loads(ask("/generate", body))["text"]
        expect(text.startswith(EXPECTED), f"the server says {text!r}")
        expect(b"<title>minivllm" in ask("/"), "it has its page")


def check_gguf(program: Path, folder: Path, file: Path) -> None:
    question = "What is the capital of France?"
    with serving(
        program, folder, file, "--max-model-len", "2048", "--served-model-name", "x"
    ) as ask:
        body = {"model": "x", "messages": [{"role": "user", "content": question}], "temperature": 0}
        text = json.loads(ask("/v1/chat/completions", body))["choices"][0]["message"]["content"]
        expect(EXPECTED in text, f"with the GGUF file the server says {text!r}")
    command = [program, "chat", file, "--temperature=0"]
    said = subprocess.check_output(command, input=question, cwd=folder, text=True)
    expect(said == f"{text}\n", f"chat says {said!r}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def main(source: str, folder: Path, gguf: Path | None) -> None:
    for name in [name for name in os.environ if name.startswith(("MINIVLLM_", "PYTHONPATH"))]:
        del os.environ[name]
    os.environ["MINIVLLM_STATE_DIR"] = str(folder / "state")
    output(sys.executable, "-m", "venv", environment := folder / "environment", cwd=folder)
    pip = environment / "bin/pip"
    program = environment / "bin/minivllm"
    package = build_wheel(pip, folder) if source == "wheel" else f"git+{ROOT.as_uri()}"
    output(pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", package, cwd=folder)
    check_files(environment)
    check_extras(program, folder)
    flags = (f"--prompt={PROMPT}", "--max-tokens=8", "--temperature=0")
    text = output(program, "generate", *flags, cwd=folder)
    expect(text.startswith(EXPECTED), f"generate says {text!r}")
    check_server(program, folder)
    if gguf:
        check_gguf(program, folder, gguf)


if __name__ == "__main__":
    source, *files = sys.argv[1:] or ["wheel"]
    if source not in ("wheel", "git") or files[1:]:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(source, Path(scratch), Path(files[0]).absolute() if files else None)
