import io
import subprocess

import pytest

from minivllm import LLM, SamplingParams
from tests.support.commands import run
from tests.support.server import BIN


def generate(*flags, stdin=b""):
    result = subprocess.run(
        [BIN / "minivllm", "generate", *flags], input=stdin, capture_output=True
    )
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def test_stdout_holds_only_the_text_that_the_server_gives(server):
    code, text, _ = generate("--prompt", "Once upon a time", "--max-tokens", "50", "--seed", "7")
    expected = server.generate("Once upon a time", max_tokens=50, seed=7)["text"]
    assert (code, text) == (0, expected + "\n")


def test_a_prompt_on_stdin_and_every_sampling_flag(tiny_llama):
    fields = {"max_tokens": 30, "temperature": 1.5, "top_k": 20, "top_p": 0.8, "seed": 3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in fields.items()]
    [expected] = LLM(tiny_llama).generate("My dog", SamplingParams(**fields, ignore_eos=True))
    stop = next(character for character in expected.text[5:] if character.isalpha())
    flags += ["--ignore-eos", "--stop", stop, "--model", tiny_llama]
    _, text, _ = generate("--prompt", "-", *flags, stdin="My dog".encode("utf-8-sig"))
    assert text == expected.text.split(stop)[0] + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stdin_may_have_a_byte_order_mark(tiny_llama, encoding, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Café".encode(encoding))))
    flags = ["--model", tiny_llama, "--backend=reference", "--max-tokens=8", "--seed=1"]
    piped, given = (run(capsys, "generate", *flags, "--prompt", text) for text in ("-", "Café"))
    assert piped[:2] == (0, given[1])


def test_a_bad_value_is_one_line():
    code, text, error = generate("--prompt", "a", "--top-p", "2")
    assert (code, text) == (1, "")
    assert error == "minivllm: top_p: Input should be less than or equal to 1\n"
