"""`minivllm batch --prompt`, from the command line to the written spreadsheet."""

import csv
import json
import shutil
import subprocess

import pytest

from minivllm import LLM, SamplingParams
from minivllm.batch.progress import Progress
from tests.support.commands import run
from tests.support.server import BIN, ROOT, eventually

FLAGS = ["--prompt=Rate: {text}", "--max-tokens=6", "--seed=1"]
SCHEMA = {
    "type": "object",
    "properties": {"label": {"const": "=1+1"}, "score": {"const": -1.5}},
    "required": ["label", "score"],
    "additionalProperties": False,
}


@pytest.fixture
def batch(tiny_llama, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def batch(content, *flags, output="out.csv"):
        if content is not None:
            (tmp_path / "in.csv").write_text(content, "cp1252")
        code, _, shown = run(capsys, "batch", "in.csv", output, "--model", tiny_llama, *flags)
        return code, shown

    return batch


def table(path="out.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_each_row_gets_the_models_reply(batch, tiny_llama):
    letters = {"type": "string", "pattern": "^[a-z]{3}$"}
    with open("schema.json", "w") as file:
        json.dump(letters, file)
    flags = [*FLAGS, "--system=Be {mood}", "--json-schema=schema.json", "--max-tokens=30"]
    code, shown = batch("text,mood\nCafé,kind\n=A1,-3\nsplit,by,commas\n", *flags)
    assert code == 1 and "2 of 3 rows are done; 1 failed" in shown
    assert "read as Windows-1252" in shown and "in.csv, row 4: the row has 3 cells" in shown
    form = {"type": "json_schema", "json_schema": {"schema": letters}}
    llm, params = LLM(tiny_llama), SamplingParams(max_tokens=30, seed=1, response_format=form)

    def reply(text, mood):
        turns = [("system", f"Be {mood}"), ("user", f"Rate: {text}")]
        messages = [{"role": role, "content": content} for role, content in turns]
        return json.loads(llm.chat(messages, params)[0].text)

    assert table()[:3] == [
        ["text", "mood", "", "reply", "error"],
        ["Café", "kind", "", reply("Café", "kind"), ""],
        ["'=A1", "-3", "", reply("=A1", "-3"), ""],
    ]


def test_a_cut_row_is_marked_and_runs_again_on_request(batch, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    flags = [*FLAGS, "--json-schema=schema.json"]
    code, shown = batch("sep=;\nid;text\n1;é\n", *flags)
    assert code == 1 and "1 cut short" in shown
    assert "é;;;" in (text := (tmp_path / "out.csv").read_text("utf-16")) and "cut short" in text
    assert batch(None, *flags, "--max-tokens=80", "--rerun-cut")[0] == 0
    right = "sep=;\r\nid;text;label;score;error\r\n1;é;'=1+1;-1,5;\r\n"
    assert (tmp_path / "out.csv").read_bytes() == right.encode("utf-16")


def test_only_what_changed_runs_again(batch, tmp_path):
    def ran(*arguments):
        assert batch(*arguments, "--max-tokens=6", "--ignore-eos")[0] == 0
        return len((tmp_path / "out.csv.journal").read_text().splitlines())

    assert ran("id,text\n1,a\n2,b\n3,b\n", "--prompt={text}") == 3
    first = table()
    assert ran("id,text\n0,new\n8,b\n9,b\n1,a\n", "--prompt={text}") == 4
    second = table()
    assert [row[1:] for row in second[2:]] == [row[1:] for row in (*first[2:], first[1])]
    assert ran(None, "--prompt=Rate {text}") == 8
    assert ran(None, "--prompt={text}") == 8 and table() == second
    assert {row[-1] for row in second[1:]} == {"the reply was cut short"}


def test_it_resumes_after_a_kill_and_after_ctrl_c(batch, tiny_llama, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "in.csv").write_text("text\n" + "".join(f"{n}\n" for n in range(100)))
    flags, journal = [*FLAGS, "--max-tokens=100", "--ignore-eos"], tmp_path / "out.csv.journal"
    command = [BIN / "minivllm", "batch", "in.csv", "out.csv", "--model", tiny_llama, *flags]
    with subprocess.Popen([*command, "--max-batch-size=1"]) as process:
        eventually(lambda: journal.exists() and journal.read_text().count("\n") > 3, 600)
        process.kill()
    journal.write_bytes(journal.read_bytes()[:-20])  # as if the kill had come in a write
    whole = journal.read_text().count("\n")
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "report", interrupt)
        assert batch(None, *flags)[0] == 130
    assert [row[-1] for row in table()].count("not run yet") == 100 - whole - 1
    assert batch(None, *flags)[0] == batch(None, *flags, output="whole.csv")[0] == 0
    assert table() == table("whole.csv") and journal.read_text().count("\n") == 100


def test_no_file_of_the_users_is_overwritten(batch, tmp_path):
    (tmp_path / "notes.csv").write_text("precious")
    (tmp_path / "link.csv").symlink_to("in.csv")
    for output, flags, cause in [
        ("in.csv", FLAGS, "must be different files"),
        ("link.csv", FLAGS, "must be different files"),
        ("notes.csv", FLAGS, "exists and has no journal"),
        ("out.xlsx", FLAGS, "the output is CSV or TSV"),
        ("out.csv", [], "needs a --prompt"),
        ("out.csv", ["--system=a"], "need --prompt"),
    ]:
        code, shown = batch("text\na\n", *flags, output=output)
        assert code == 1 and cause in shown
    left = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert left == {"in.csv": "text\na\n", "link.csv": "text\na\n", "notes.csv": "precious"}


def test_a_journal_of_version_1_gives_its_output_again(batch, tmp_path):
    sample = ROOT / "tests/samples/sheet-v1"
    for name in ("in.csv", "schema.json", "out.csv.journal"):
        shutil.copy(sample / name, tmp_path)
    code, shown = batch(None, "--prompt=Rate: {text}", "--json-schema=schema.json", "--model=model")
    assert code == 0 and "3 of 3 rows are done (3 from an earlier run)" in shown
    assert (tmp_path / "out.csv").read_bytes() == (sample / "out.csv").read_bytes()
