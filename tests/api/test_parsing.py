"""The limits on JSON, which hold before anything is built from it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minivllm.api import parsing
from minivllm.api.bodies import ChatBody
from minivllm.api.endpoints import ENDPOINTS
from minivllm.api.parsing import MAX_IDS, MAX_VALUES, Tally, counted, parse_body
from minivllm.errors import RequestError

TEXTS = st.text('\\"[]{},é\n\U0001f600a', max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
)


def containers(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + sum(map(containers, inner)) if isinstance(value, dict | list) else 0


@given(VALUES, st.integers(1, 9), st.booleans(), st.sampled_from(["utf-8-sig", "utf-8", "utf-16"]))
def test_it_reads_and_writes_as_json_does_wherever_slices_end(value, size, escaped, encoding):
    with pytest.MonkeyPatch.context() as patch, counted(tally := Tally(large=True)):
        patch.setattr(parsing, "SLICE", size)
        assert parse_body(json.dumps(value, ensure_ascii=escaped).encode(encoding)) == value
        assert parsing.dump_json(value) == json.dumps(value, ensure_ascii=False)
    assert tally.containers == containers(value)


def many(item, count):
    return b"[%b]" % b",".join([item] * count)


@pytest.mark.parametrize(
    ("item", "count"), [(b"1", MAX_IDS + MAX_VALUES), (b"[]", MAX_VALUES), (b'""', 3 * MAX_VALUES)]
)
def test_too_many_values_are_refused_unparsed(monkeypatch, item, count):
    monkeypatch.delattr(json, "loads")
    with pytest.raises(
        RequestError, match="over 262144 JSON values or 2359296 token ids"
    ) as caught:
        parse_body(b'{"prompt":%b}' % many(item, count))
    assert caught.value.status == 413


def test_only_token_ids_may_come_in_greater_numbers():
    ids = many(b"1", MAX_VALUES + 1)
    assert len(parse_body(b'{"input":[%b,%b]}' % (ids, ids))["input"]) == 2
    assert parse_body(json.dumps({"prompt": ids.decode() + "[" * 10**6}).encode())
    for body in (b'{"tools":[{"a":%b}]}' % ids, b'{"a":%b}' % ids.replace(b"1", b"null")):
        with pytest.raises(RequestError, match="JSON values"):
            parse_body(body)


def test_json_in_strings_counts_towards_the_request():
    call = {"function": {"name": "f", "arguments": many(b"[]", 2000).decode()}}
    body = json.dumps({"messages": [{"role": "assistant", "tool_calls": [call] * 200}]})
    with pytest.raises(RequestError, match="JSON values"), counted(Tally()):
        ChatBody.check(parse_body(body.encode()))


def unbounded(schema, name=""):
    """Yield the fields whose every wrong item would get an error of its own, in one call."""
    if isinstance(schema, dict):
        items = schema.get("items_schema") or schema.get("values_schema")
        collection = schema.get("type") in ("list", "dict") and items and items["type"] != "any"
        if collection and not schema.get("fail_fast"):
            yield name
        for key, inner in schema.items():
            if key not in ("metadata", "json_schema_input_schema", "serialization", "default"):
                named = isinstance(inner, dict) and inner.get("type") == "model-field"
                yield from unbounded(inner, key if named else name)
    elif isinstance(schema, list | tuple):
        for inner in schema:
            yield from unbounded(inner, name)


def test_every_list_of_every_dialect_stops_at_its_first_error():
    bodies = {endpoint.body_type for endpoint in ENDPOINTS.values()}
    assert [
        (b.__name__, name) for b in bodies for name in unbounded(b.__pydantic_core_schema__)
    ] == []
