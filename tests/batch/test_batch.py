"""`minivllm batch`. All but the test of a kill call its `main`, to spare the start of a process."""

import json
import shutil
import subprocess

import pytest
from openai.types.chat import ChatCompletion

from minivllm import LLM, SamplingParams
from minivllm.batch import runner
from minivllm.batch.journal import Journal
from minivllm.cli import main
from tests.support.server import BIN, ROOT, eventually

MESSAGES = [{"role": "user", "content": "My dog"}]
ROWS = [
    {"prompt": "Café", "id": 7},
    "My dog",
    {"messages": MESSAGES, "max_tokens": 2, "seed": 5},
    {
        "custom_id": "a",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"messages": MESSAGES},
    },
    {"input": ["My", "dog"]},
]


@pytest.fixture
def batch(tiny_llama, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content=None, *flags, model=tiny_llama):
        if content is not None:
            (tmp_path / "in").write_bytes(content)
        code = main(["batch", "in", "out", "--model", str(model), "--max-tokens=4", *flags])
        return code, capsys.readouterr().err

    return run


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def records(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda record: record["line"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_kind_of_row_and_its_seed(batch, tiny_llama, tmp_path, encoding):
    code, shown = batch(jsonl(ROWS).replace("\n", "\r\n\r\n").encode(encoding))
    assert code == 0 and "ETA" in shown and "5 of 5 rows are done" in shown
    found = records(tmp_path / "out")
    assert [(r["line"], r["custom_id"]) for r in found] == [
        (1, 7),
        (3, None),
        (5, None),
        (7, "a"),
        (9, None),
    ]
    llm, bodies = LLM(tiny_llama), [record["response"]["body"] for record in found]
    assert (
        bodies[0]["text"]
        == llm.generate("Café", SamplingParams(max_tokens=4, seed=found[0]["seed"]))[0].text
    )
    assert (found[2]["seed"], bodies[2]["usage"]["completion_tokens"]) == (5, 2)
    reply = ChatCompletion.model_validate(bodies[3], strict=True).choices[0].message.content
    assert reply == llm.chat(MESSAGES, SamplingParams(max_tokens=4, seed=found[3]["seed"]))[0].text
    assert [item["embedding"] for item in bodies[4]["data"]] == llm.embed(["My", "dog"])


def test_a_bad_row_is_reported_by_line_and_can_be_mended(batch, tmp_path):
    bad = {
        b'{"prompt": ': "not valid JSON",
        b'"caf\xe9"': "not UTF-8",
        b"[1]": "object or string",
        b'{"text": "a"}': "needs one of prompt",
        b'{"prompt": [99999]}': "outside the vocabulary",
        b'{"prompt": "a", "model": "\\u001b[2J"}': "not served here",
        b'{"url": "/v1/images", "body": {}}': "url: must be one of",
        b'"%s"' % (b"a" * (9 << 20)): "is over",
    }
    code, shown = batch(b"\n".join([b'"My"', *bad, b'"dog"']))
    before = records(tmp_path / "out")
    assert code == 1 and "2 of 10 rows are done; 8 failed" in shown and "\x1b" not in shown
    for record, cause in zip(before[1:-1], bad.values(), strict=True):
        assert cause in record["error"]["message"]
        assert f"in, line {record['line']}: {record['error']['message']}" in shown
    assert batch(b'"My"\n' * 9 + b'"dog"')[0] == 0
    after = records(tmp_path / "out")
    assert [r["line"] for r in after] == list(range(1, 11)) and after[::9] == before[::9]


@pytest.mark.parametrize("place", ["route", "encode_record"])
def test_a_bug_fails_its_row_alone(batch, tmp_path, monkeypatch, place):
    def faulty(value, *rest):
        if value.get("custom_id") == "bad" and not value.get("error"):
            raise KeyError("a planted fault")
        return sound(value, *rest)

    sound = getattr(runner, place)
    monkeypatch.setattr(runner, place, faulty)
    code, shown = batch(jsonl(["My", {"prompt": "My", "custom_id": "bad"}, "dog"]).encode())
    assert code == 1 and "2 of 3 rows are done; 1 failed" in shown and "a planted fault" in shown
    error = records(tmp_path / "out")[1]["error"]
    assert (error["code"], error["type"]) == ("internal_error", "server_error")


def test_it_resumes_after_a_kill_with_nothing_lost_or_doubled(batch, tiny_llama, tmp_path):
    prompts, output = [[5, n] for n in range(200)], tmp_path / "out"
    flags = ["--max-tokens=150", "--ignore-eos", "--seed=1"]
    (tmp_path / "in").write_text(jsonl({"prompt": prompt} for prompt in prompts))
    command = [
        BIN / "minivllm",
        "batch",
        "in",
        "out",
        "--model",
        tiny_llama,
        "--max-batch-size=1",
        *flags,
    ]
    with subprocess.Popen(command) as process:
        eventually(lambda: output.exists() and output.read_text().count("\n") > 3, 600)
        process.kill()
    output.write_bytes(output.read_bytes()[:-20])  # as if the kill had come in a write
    kept = output.read_text().rpartition("\n")[0]
    code, shown = batch(None, *flags)
    assert code == 0 and "from an earlier run" in shown and output.read_text().startswith(kept)
    right = LLM(tiny_llama).generate(
        prompts, SamplingParams(max_tokens=150, ignore_eos=True, seed=1)
    )
    assert [r["response"]["body"]["text"] for r in records(output)] == [each.text for each in right]


def test_an_output_that_belongs_to_another_batch_is_left_alone(batch, tmp_path):
    output = tmp_path / "out"
    batch(b'"My"\n')
    ours = output.read_bytes()
    for content, arguments, cause in [
        (ours, (b'"dog"\n',), "have changed"),
        (ours, (b'"My"\n', "--seed=1"), "have changed"),
        (b"precious notes", (), "not a result of minivllm batch"),
        (ours.replace(b'"version": 1', b'"version": 2'), (), "has version 2"),
    ]:
        output.write_bytes(content)
        code, shown = batch(*arguments)
        assert (code, output.read_bytes()) == (1, content) and cause in shown
    output.write_bytes(ours)
    held = Journal(output)
    assert "another job is writing" in batch()[1]
    held.close()


def test_an_output_of_version_1_is_resumed(batch, tmp_path):
    sample = ROOT / "tests/samples/batch-v1"
    shutil.copy(sample / "out.jsonl", tmp_path / "out")
    code, shown = batch((sample / "in.jsonl").read_bytes(), model="gpt2")
    assert code == 0 and "2 of 2 rows are done (2 from an earlier run)" in shown
