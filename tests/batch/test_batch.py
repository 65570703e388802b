"""`minivllm batch`. All but the test of a kill call its `main`, to spare the start of a process."""

import json
import shutil
import subprocess

import pytest
from openai.types.chat import ChatCompletion

from minivllm import LLM, SamplingParams
from minivllm.batch import runner
from minivllm.batch.journal import Journal
from minivllm.batch.jsonl import read_rows
from minivllm.batch.rows import Row, route
from minivllm.cli import main
from minivllm.errors import MinivllmError, RequestError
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
        b'"caf\x81!"': "not UTF-8",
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
        (ours, (b'"My"\n', "--max-tokens=5"), "have changed"),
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


def test_a_cut_reply_with_a_schema_is_counted_apart_and_can_run_again(batch, tmp_path):
    rows = [
        "My",
        {"prompt": "My", "json_schema": {"const": {"animal": "dog"}}},
        {"prompt": "My", "guided_regex": "[0-9]{9}", "max_tokens": 2},
    ]
    for _ in range(2):
        code, shown = batch(jsonl(rows).encode())
        assert code == 1 and "1 of 3 rows are done" in shown and "0 failed; 2 cut short" in shown
    before = records(tmp_path / "out")
    assert [record["cut"] for record in before] == [False, True, True]
    rows[2]["max_tokens"] = 20
    assert batch(jsonl(rows).encode(), "--max-tokens=60", "--rerun-cut")[0] == 0
    after = records(tmp_path / "out")
    assert after[0] == before[0] and [record["cut"] for record in after] == [False] * 3
    assert json.loads(after[1]["response"]["body"]["text"]) == {"animal": "dog"}
    code, shown = batch(None, "--max-tokens=60")
    assert code == 0 and "3 of 3 rows are done (3 from an earlier run)" in shown


def test_a_resume_with_other_settings_names_them(batch):
    batch(b'"My"\n', "--kv-dtype=fp32")
    assert "warning" not in batch(None, "--kv-dtype=fp32", "--max-batch-size=2")[1]
    code, shown = batch(None, "--precision=int8")
    assert code == 0 and "kv_dtype was fp32 and is unset; precision was unset and is int8" in shown


def test_input_with_a_limit_gets_a_response(batch, tmp_path):
    assert batch(jsonl([{"input": "My", "max_tokens": "6", "ignore_eos": "TRUE"}]).encode())[0] == 0
    body = records(tmp_path / "out")[0]["response"]["body"]
    assert (body["object"], body["usage"]["output_tokens"]) == ("response", 6)


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"input": "a", "dimensions": 2, "text": "a data set's column"}, "/embeddings"),
        ({"input": "a", "max_tokens": ""}, "/embeddings"),
        ({"input": "a", "temperature": 0}, "/v1/responses"),
        ({"input": "a", "instructions": "b"}, "/v1/responses"),
        ({"input": MESSAGES}, "/v1/responses"),
    ],
)
def test_a_rows_own_fields_choose_its_route(fields, path):
    assert route(fields, {"max_tokens": 4})[0] == path


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"input": "a", "max_tokens": 2, "dimensions": 2}, "dimensions"),
        ({"prompt": "a", "encoding_format": "float"}, "encoding_format"),
        ({"messages": MESSAGES, "system": "b"}, "system"),
    ],
)
def test_a_field_of_another_route_is_not_passed_over(fields, name):
    with pytest.raises(RequestError, match=f"^{name}: "):
        route(fields, {})


def test_values_and_names_as_a_spreadsheet_exports_them():
    texts = {"prompt": "12", "stop": "7", "cache_salt": "true", "min_p": "0,5"}
    given = {"Max Tokens": " 6", "top_p": ".5", "seed": str(2**60 + 1), "stream": "FALSE", "n": ""}
    right = {"max_tokens": 6, "top_p": 0.5, "seed": 2**60 + 1, "stream": False, "n": 2}
    for content in (texts | given, {"url": "/generate", "body": texts | given}):
        body = route(content, {"n": 2})[1]
        assert {name: body[name] for name in texts | right} == texts | right


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS, indent=2),
        json.dumps(ROWS),
        "[" + ",\n".join(map(json.dumps, ROWS)) + "]",
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
    ids=["indented array", "array on a line", "an item a line", "indented rows"],
)
def test_rows_that_are_not_one_to_a_line(tmp_path, text):
    (path := tmp_path / "in.json").write_text(text, "utf-16")
    rows = list(read_rows(path))
    assert [json.loads(row.text) for row in rows] == ROWS
    assert len({row.line for row in rows}) == len(ROWS)


def test_a_broken_array_is_one_message(batch, tmp_path):
    code, shown = batch(b'[\n  {"prompt": "a"}\n  {"prompt": "b"}\n]')
    assert (code, shown.count("\n")) == (1, 1) and "array" in shown and "line 3" in shown
    assert not (tmp_path / "out").exists()


def test_a_row_in_windows_1252_leaves_the_others_in_utf_8(tmp_path):
    line = '{"prompt": "Café £5"}\n'
    (path := tmp_path / "in").write_bytes(line.encode() + line.encode("cp1252"))
    assert [row.content() for row in read_rows(path)] == [{"prompt": "Café £5"}] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [("```json", "code fence"), ("// notes", "a comment"), ('{"prompt": "a"},', "a comma")],
)
def test_a_slip_in_a_row_is_named(text, cause):
    with pytest.raises(MinivllmError, match=f"the line has .*{cause}"):
        Row(1, text).content()
