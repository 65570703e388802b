"""Rewritten schemas, run through llguidance on bytes, with `jsonschema` as the oracle."""

import datetime
import decimal
import itertools
import json
import re
import subprocess
import sys
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from minivllm.errors import RequestError
from minivllm.tokenizer.schemas import enforceable, json_rule
from minivllm.wire.messages import Schema
from tools.schema_check import Grammar

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
VALUES = [None, True, False, -1, 0, 1, 2, 3, 1.5, "", "a", "b", "ab", "abc"]
VALUES += [[], [1], [1, 1], [1, 2], [2, "a"], ["a", "b"], ["a", "a"], [1, 2, 3]]
VALUES += [
    dict(zip(keys, values, strict=True))
    for count in range(4)
    for keys in itertools.combinations(["a", "b", "xy"], count)
    for values in itertools.product([1, "a"], repeat=count)
]


def rewritten(schema, strict=True, tool=None):
    return enforceable(Schema(json.dumps(schema), strict), tool)


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def needs(*names):
    return {"required": list(names)}


def allowed(schema, values, **options):
    return list(filter(Grammar(rewritten(schema, **options)).accepts, values))


def valid(schema, values):
    oracle = jsonschema.validators.validator_for(schema)(schema)
    return list(filter(oracle.is_valid, values))


def draft(number, **schema):
    return {"$schema": f"http://json-schema.org/draft-0{number}/schema#", **schema}


CLOSED = {"additionalProperties": False}
EXACT = [
    {"not": {"enum": ["a", "ab", 1, None, [1], []]}},
    {"not": record(["a"], a=INTEGER | {"minimum": 1}) | {"properties": {"a": TEXT}}},
    {"not": {"not": {"type": "array", "prefixItems": [{"maximum": 1}], "items": False}}},
    {"oneOf": [{"minimum": 1, "type": "number"}, {"maximum": 2}]},
    {"oneOf": [needs("a"), needs("b"), {"not": {"anyOf": [needs("a"), needs("b")]}}]},
    {"oneOf": [record(a=TEXT) | CLOSED, record(a={}, b=TEXT) | CLOSED]},
    {"if": record(["a"], a={"const": 1}), "then": needs("b"), "else": {"maxLength": 1}},
    {"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"b": record(xy=TEXT)}},
    draft(7, dependencies={"a": ["xy"], "xy": record(b=INTEGER)}),
    draft(7, items=[INTEGER], additionalItems=TEXT),
    draft(7, definitions={"n": INTEGER}, maximum=0, **{"$ref": "#/definitions/n"}),
    draft(4, minimum=1, exclusiveMinimum=True, maximum=3, exclusiveMaximum=False),
    {"$defs": {"n": {"$anchor": "n", **INTEGER}}, "items": {"$ref": "#n", "maximum": 1}},
    {"$id": "urn:x", "properties": {"a": TEXT, "b": {"$ref": "urn:x#/properties/a"}}},
    {"propertyNames": TEXT, "additionalProperties": INTEGER},
    {"propertyNames": {"enum": ["a", "xy"]}, "additionalProperties": TEXT},
    {"propertyNames": {"pattern": "^[ax]"}, "properties": {"a": TEXT, "b": TEXT}},
    {"propertyNames": {"maxLength": 1}},
    {"allOf": [record(a=TEXT), {"patternProperties": {"y": {}}}], "unevaluatedProperties": False},
    {"allOf": [{"prefixItems": [INTEGER]}], "unevaluatedItems": TEXT},
    {"uniqueItems": True, "maxItems": 1},
    {"uniqueItems": True, "items": {"enum": [1, 2, "a"]}, "minItems": 1},
    {"type": "string", "format": "path", "maxLength": 2**53},
    {"type": "integer", "format": "uint64", "minimum": 0, "maximum": 2**64 - 1},
    {"type": "number", "minimum": -1.7976931348623157e308, "exclusiveMaximum": 2},
    record(a=TEXT, b=TEXT) | CLOSED | {"minProperties": 1, "maxProperties": 5},
    {"type": "null", "x-guidance": {"lenient": True, "whitespace_pattern": "x"}},
]


@pytest.mark.parametrize("schema", EXACT, ids=json.dumps)
def test_what_is_rewritten_exactly(schema):
    assert allowed(schema, VALUES) == valid(schema, VALUES) != []


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)(?!.*\.\.)[a.]{1,3}@?1?$",
        r"^(?!^[-.]*$)-?\d*\.?\d*$",
        r"^(?=.*\d)(?=.*[a-z]).{3,}$",
        r"^(?!$)(?!.*[@\n])",
        r"^(?!a1$|-)(?!.*\.$)",
        r"^(?!\s*$)(?![\s\S]*--)",
        r"^[[a&&-]+$|\@{",
    ],
)
@pytest.mark.filterwarnings("ignore:Possible")
def test_patterns(pattern):
    texts = ["".join(each) for n in range(5) for each in itertools.product("a1.-@\n", repeat=n)]
    javascript = re.compile(pattern.replace("$", r"\Z"))
    assert allowed(TEXT | {"pattern": pattern}, texts) == list(filter(javascript.search, texts))


def test_openapi():
    pets = {"Cat": record(lives=INTEGER), "Dog": record(tricks=TEXT | {"nullable": True})}
    schema = {
        "oneOf": [{"$ref": f"#/components/{name}"} for name in pets],
        "discriminator": {"propertyName": "kind", "mapping": {"dog": "#/components/Dog"}},
        "components": pets,
    }
    good = [{"kind": "Cat", "lives": 9}, {"kind": "dog", "tricks": None}]
    bad = [{"lives": 9}, {"kind": "Dog"}, {"kind": "Cat", "lives": None}]
    assert allowed(schema, good + bad) == good


DECIMAL = TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"}  # as some of pydantic's releases say


class Leaf(pydantic.BaseModel):
    kind: Literal[0] = 0
    price: Annotated[
        decimal.Decimal, pydantic.WithJsonSchema({"anyOf": [{"type": "number"}, DECIMAL]})
    ]


class Tree(pydantic.BaseModel):
    kind: Literal[1] = 1
    parts: list[Annotated["Leaf | Tree", pydantic.Field(discriminator="kind")]]
    days: dict[uuid.UUID, datetime.date] = {}
    flags: set[Literal["r", "w"]] = set()
    size: tuple[int, pydantic.PositiveFloat] | None = None


def test_a_pydantic_model_as_a_strict_tool():
    key = str(uuid.UUID(int=1))
    leaf = {"kind": 0, "price": "-1.50"}
    good = [
        {"parts": [leaf, {"kind": 1, "parts": [leaf]}]},
        {"parts": [], "days": {key: "2024-02-29"}, "flags": ["w", "r"], "size": [1, 0.5]},
    ]
    bad = [{"parts": [each]} for each in (leaf | {"price": "-."}, {"price": 1}, leaf | {"kind": 1})]
    bad += [{"parts": [], "days": each} for each in ({"x": "2024-01-01"}, {key: "today"})]
    bad += [{"parts": [], "flags": ["r", "r"]}, {"parts": [], "size": [1, 0]}]
    assert all(map(Tree.model_validate, good))
    assert allowed(Tree.model_json_schema(), good + bad, tool="plant") == good


def test_a_tool_s_root_lists_its_arguments_and_each_stands_alone():
    schema = {"allOf": [record(["a"], a=TEXT), record(b={"$ref": "#"})]}
    schema["oneOf"] = [needs("b"), record(["xy"], xy=INTEGER)]
    result = rewritten(schema, tool="f")
    assert (list(result["properties"]), result["required"]) == (["a", "b", "xy"], ["a"])
    inner = Grammar(result["properties"]["b"] | {"$defs": result["$defs"]})
    assert list(filter(inner.accepts, VALUES)) == valid(schema, VALUES) != []


def test_a_tool_with_many_combinations_still_lists_its_arguments():
    schema = record(**{f"{letter}{n}": INTEGER for n in range(6) for letter in "ab"})
    schema["allOf"] = [{"oneOf": [needs(f"a{n}"), needs(f"b{n}")]} for n in range(6)]
    assert rewritten(schema, strict=False, tool="f")["properties"] == schema["properties"]
    values = [{f"a{n}": 1 for n in range(count)} for count in (6, 2)]
    assert allowed(schema, values, tool="f") == values[:1]


def test_a_tool_takes_only_the_arguments_that_it_lists():
    values = [{"a": 1}, {"a": 1, "b": 1}, 3]
    assert allowed({"properties": {"a": INTEGER}}, values, tool="f") == values[:1]
    for more in ({}, record(a=INTEGER) | {"additionalProperties": True}):
        assert allowed(more, values, tool="f") == values[:2]


def test_an_escape_cannot_smuggle_in_a_listed_key():
    grammar = Grammar(rewritten(record(a=INTEGER)))
    assert grammar.accepts_text('{"a": 1, "b": "x"}')
    assert not grammar.accepts_text(r'{"a": 1, "\u0061": "x"}')


def test_the_layout_is_ours():
    rule = json_rule({"x-guidance": {"whitespace_flexible": True}})
    assert json.loads(rule.removeprefix("%json"))["x-guidance"]["whitespace_flexible"] is False


@pytest.mark.parametrize(
    ("keyword", "odd", "fits"),
    [
        ("pattern", TEXT | {"pattern": r"^(a)\1$"}, "b"),
        ("pattern", TEXT | {"pattern": r"^(?!.*abc)[a-c]+$"}, "abc"),
        ("uniqueItems", {"type": "array", "uniqueItems": True}, [1, 1]),
        ("contains", {"type": "array", "contains": TEXT}, []),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1),
        ("minProperties", {"type": "object", "minProperties": 2}, {"a": 1}),
        ("enum", {"const": 2**53 + 1}, 1),
        ("$ref", {"$ref": "other.json"}, 1),
        ("$ref", {"$ref": "#/properties/a"}, 1),
    ],
)
def test_what_cannot_be_enforced(keyword, odd, fits):
    schema = record(["a", "b"], a=odd, b=INTEGER)
    with pytest.raises(RequestError) as refusal:
        rewritten(schema, tool="send")
    assert (refusal.value.code, refusal.value.param) == ("invalid_schema", "tools")
    assert f"{keyword} at #/properties/a" in str(refusal.value) and "'send'" in str(refusal.value)
    values = [{"a": fits, "b": 1}, {"a": fits, "b": "x"}]
    with capture_logs() as logs:
        for _ in range(2):
            assert allowed(schema, values, strict=False, tool="send") == values[:1]
    [line] = logs
    assert line["tool"] == "send" and keyword in line["passed_over"]


@pytest.mark.parametrize(
    "odd",
    [{"type": "banana"}, {"required": True}, {"maxLength": -1}, {"anyOf": [3]}, {"enum": "a"}, 7],
)
def test_an_invalid_schema_fails_a_format_but_not_a_tool(odd):
    schema = record(a=odd, b=INTEGER)
    with pytest.raises(RequestError, match=r"not valid: .* at #/properties/a") as refusal:
        enforceable(Schema(json.dumps(schema), False, param="guided_json"))
    assert refusal.value.param == "guided_json"
    values = [{"a": 1, "b": 1}, {"b": "x"}]
    assert allowed(schema, values, strict=False, tool="f") == values[:1]


@pytest.mark.parametrize("text", ["{", "[]", "false", '{"type": "string"}', "[" * 5000])
def test_a_hopeless_tool_takes_any_object(text):
    grammar = Grammar(enforceable(Schema(text, False), "f"))
    assert grammar.accepts({"a": 1}) and not grammar.accepts("a")
    with pytest.raises(RequestError, match="the tool 'f'"):
        enforceable(Schema(text, True), "f")


def doubling(keyword):
    """Each definition uses the next one twice."""
    refs = [{"$ref": f"#/$defs/{number}"} for number in range(41)]
    levels = {
        str(n): {keyword: [record([f"x{n}"], a=refs[n + 1]), record(b={"not": refs[n + 1]})]}
        for n in range(40)
    }
    return record(a=refs[0]) | {"$defs": levels | {"40": TEXT}}


HUGE = {
    "negations": doubling("oneOf"),
    "choices": record(
        a={"allOf": [{"oneOf": [needs(f"x{n}"), needs(f"y{n}")]} for n in range(40)]}
    ),
    "patterns": record(**{f"x{n}": {"pattern": f"^{n}" + "[a-z]?" * 800} for n in range(100)}),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_schema_that_would_blow_up_keeps_its_skeleton(name):
    schema = HUGE[name] | {"properties": HUGE[name]["properties"] | {"b": INTEGER}}
    with pytest.raises(RequestError, match=r"too (large|deeply|many combinations)"):
        rewritten(schema)
    assert allowed(schema, [{"b": 1}, {"b": "x"}], strict=False, tool="f") == [{"b": 1}]


def test_a_long_chain_of_definitions():
    chain = {str(n): record(a={"$ref": f"#/$defs/{n + 1}"}) | CLOSED for n in range(300)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {"300": TEXT}}
    assert allowed(schema, [{"a": {"a": {}}}, {"a": {"a": 1}}]) == [{"a": {"a": {}}}]


def test_neither_numpy_nor_torch_is_imported():
    code = "import sys, minivllm.tokenizer.schemas; assert not {'numpy', 'torch'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


NAMES = st.sampled_from(["a", "b", "xy"])
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
PATTERNS = st.sampled_from(["^a", "b$", "^(?!a)", "^[ab]*$", "x", "^(?=.b)(?!.*c)"])
COUNTS = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
ONE_SCHEMA = ["not", "items", "additionalProperties", "propertyNames"]
ONE_SCHEMA += ["unevaluatedProperties", "unevaluatedItems"]


def keyword(names, values):
    return st.dictionaries(st.sampled_from(names), values, min_size=1, max_size=1)


def merged(keywords):
    groups = st.lists(keywords, min_size=1, max_size=3)
    return groups.map(lambda found: {key: value for each in found for key, value in each.items()})


SIMPLE = st.one_of(
    keyword(["type"], TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True)),
    keyword(COUNTS + BOUNDS, st.integers(0, 3)),
    keyword(["multipleOf"], st.sampled_from([0.5, 2])),
    keyword(["enum"], st.lists(st.sampled_from(VALUES), min_size=1, max_size=4)),
    keyword(["required"], st.lists(NAMES, min_size=1, max_size=2, unique=True)),
    keyword(["pattern"], PATTERNS),
    st.sampled_from([{"uniqueItems": True}, {"properties": {"a": {"$ref": "#"}}}]),
)


def compound(inner):
    return merged(
        st.one_of(
            SIMPLE,
            keyword(ONE_SCHEMA, inner),
            keyword(
                ["allOf", "anyOf", "oneOf", "prefixItems"], st.lists(inner, min_size=1, max_size=3)
            ),
            keyword(["properties", "dependentSchemas"], st.dictionaries(NAMES, inner, max_size=2)),
            keyword(["patternProperties"], st.dictionaries(PATTERNS, inner, max_size=2)),
            st.fixed_dictionaries({"if": inner}, optional={"then": inner, "else": inner}),
        )
    )


SCHEMAS = compound(st.recursive(merged(SIMPLE) | st.booleans(), compound, max_leaves=6))
INSTANCES = st.recursive(
    st.sampled_from(VALUES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)


@settings(
    max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(SCHEMAS, st.lists(INSTANCES, max_size=5))
def test_random_schemas(schema, instances):
    """Strict lets nothing invalid through. Not strict stops nothing valid."""
    values = VALUES + instances
    right = valid(schema, values)
    try:
        assert allowed(schema, right, strict=False) == right
    except RequestError as error:
        assert "unsatisfiable" in str(error) and not right
    try:
        got = allowed(schema, values)
        assert valid(schema, got) == got
    except RequestError as error:
        assert "cannot be enforced" in str(error) or not right
    assert rewritten(schema, strict=False, tool="f")["type"] == "object"
