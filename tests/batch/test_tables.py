"""Spreadsheets as they are saved and opened. No model runs here."""

import gzip
import json

import pytest

from minivllm.batch import excel, template
from minivllm.batch.plan import JobOptions
from minivllm.batch.sheet import Sheet
from minivllm.errors import MinivllmError
from minivllm.settings import NamedSettings

CLEAN = 'id,text\n1,"Café, £5"\n2,"two\nlines; ""quoted"""\n'
PROMPTS = ["Café, £5", 'two\nlines; "quoted"']
SEMICOLONS = 'id;text\n1;Café, £5\n2;"two\nlines; ""quoted"""\n'
SAVED = {
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t", 3),
    "sep line": "\ufeffsep=;\r\n" + SEMICOLONS,
    "titles": "Report, May\nText,\n\n" + CLEAN,
    "titles with semicolons": "Text\nby Ann, Bob, Cy;;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("\n2", "\n\n,\n  \n2") + ",\n",
    "header": CLEAN.replace("id,text", "ID,TEXT\xa0"),
    "spaces": 'id, "text"\n1, "Café, £5"\n2, "two\nlines; ""quoted"""',
    "short and long rows": CLEAN.replace("text", "text,note").replace('5"', '5",,,'),
    "unused duplicates": CLEAN.replace("text", "text,id,Text"),
    "one column": 'text\nCafé, £5\n"two\nlines; ""quoted"""',
    "as macOS stores accents": CLEAN.replace("é", "e\u0301"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, prompt="{text}", encoding=None, schema=None):
        path = tmp_path / "in.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        defaults = {"response_format": {"json_schema": {"schema": schema}}} if schema else {}
        return Sheet(path, {"user": prompt}, JobOptions(NamedSettings(), defaults), encoding)

    return read


def prompts(sheet):
    return [json.loads(row.text)["messages"][0]["content"] for row in sheet.rows.values()]


def answered(sheet, *texts, delimiter=","):
    records = [
        {"digest": digest, "error": None, "cut": False}
        | {"response": {"body": {"choices": [{"message": {"content": text}}]}}}
        for digest, text in zip(sheet.rows, texts, strict=False)
    ]
    return sheet.with_results(records, delimiter)


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_saved_file_gives_the_prompts_of_a_clean_one(read, content):
    sheet = read(content)
    assert prompts(sheet) == PROMPTS and not sheet.ragged and not sheet.skipped


def test_a_very_long_cell_and_another_code_page(read):
    assert prompts(read("text\n" + "a" * 200_000)) == ["a" * 200_000]
    assert prompts(read("text\nŁódź".encode("cp1250"), encoding="cp1250")) == ["Łódź"]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b"PK\x03\x04\x14\0", {}, r"\.xlsx.*CSV UTF-8"),
        (b"\xd0\xcf\x11\xe0\xa1", {}, r"\.xls workbook"),
        (gzip.compress(b"text", mtime=0), {}, "gzip"),
        ("\n\n", {}, "is empty"),
        ("Title\nid;body\n1;a", {}, "names {text}.*row 2 has 'id', 'body'"),
        ("text,id,text\na,b,c", {}, "columns 1 and 3"),
        ('id,text\n1,a\n2,"b\n3,c\n', {}, "row 3: a cell begins with a quote"),
        ('id,text\n1,"a\n2,"b"\n', {}, "row 2: a cell begins with a quote"),
        (CLEAN, {"prompt": "Rate: {{text}}"}, "names no column"),
        (CLEAN, {"encoding": "ascii"}, "--encoding"),
        (CLEAN, {"encoding": "klingon"}, "unknown encoding"),
    ],
)
def test_a_file_that_cannot_be_used_is_explained(read, content, options, cause):
    with pytest.raises(MinivllmError, match=cause):
        read(content, **options)


def test_braces_of_json_are_text_and_a_cell_is_not_a_template():
    text = 'As {"a": {"b": 1}}, {} or {{c}}: { Full name } {x.0}'
    cells = {"Full name": "{x.0}", "x.0": "1"}
    assert template.fill(text, cells) == 'As {"a": {"b": 1}}, {} or {c}: {x.0} 1'


def test_every_row_and_cell_is_kept_in_its_place(read):
    sheet = read("Title\nid,text,Reply\n1,a\n\n2,,x\n3,b,c,d\n4,a,y\n5,e,z\n")
    ragged = "the row has 4 cells and the header has 3"
    rows = answered(sheet, " first\n", "second")
    assert rows[5].pop().startswith(ragged)
    assert rows == [
        ["Title", "", "", "", "", ""],
        ["id", "text", "Reply", "", "reply_2", "error"],
        ["1", "a", "", "", "first", ""],
        ["", "", "", "", "", ""],
        ["2", "", "x", "", "", "skipped: the prompt's cells are empty"],
        ["3", "b", "c", "d", ""],
        ["4", "a", "y", "", "second", ""],
        ["5", "e", "z", "", "", "not run yet"],
    ]


def test_a_schemas_fields_become_columns(read):
    schema = {"properties": dict.fromkeys(("score", "text", "error", "tags"), True)}
    reply = json.dumps({"tags": ["é", 1.5], "score": -1.5, "error": False, "more": None})
    assert answered(read("id;text\n1;a", schema=schema), reply, delimiter=";") == [
        ["id", "text", "score", "text_2", "error", "tags", "more", "error_2"],
        ["1", "a", "-1,5", "", "false", '["é", 1.5]', "", ""],
    ]
    labelled = answered(read("text\na", schema={"enum": ["yes", "no"]}), '"yes"')
    assert labelled == [["text", "reply", "error"], ["a", "yes", ""]]


@pytest.mark.parametrize(
    "cell", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r\n=1", " =1", "\uff1d1", "- a", "+1-555"]
)
def test_a_formula_becomes_text(cell):
    assert excel.defused(cell) == f"'{cell}"


@pytest.mark.parametrize(
    "cell", ["-3", "+4.5", "-1.234,5", "-1 234", "-.5", "-1e-07", "-12%", "-$5", "-", "a=b", "'=1"]
)
def test_numbers_and_plain_text_stay(cell):
    assert excel.defused(cell) == cell


@pytest.mark.parametrize(
    ("content", "name", "delimiter"),
    [
        (SEMICOLONS, "out.csv", ";"),
        (SEMICOLONS, "out.TSV", "\t"),
        (SAVED["tabs"], "out.txt", "\t"),
        (SAVED["tabs"], "out.csv", ","),
        (SAVED["one column"], "out.csv", ","),
    ],
)
def test_the_outputs_delimiter(read, tmp_path, content, name, delimiter):
    assert excel.output_delimiter(read(content).table, tmp_path / name) == delimiter
