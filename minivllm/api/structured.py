"""The ways in which a request may constrain its reply's text."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from minivllm.api import checks
from minivllm.api.checks import Checked, Json, JsonObject, Text, json_text
from minivllm.errors import RequestError
from minivllm.settings.values import ANY_CASE
from minivllm.wire.messages import Schema

ANY_OBJECT = {"type": "object"}


def json_schema(schema: Json, strict: bool, param: str) -> Schema:
    return Schema(json_text(schema), strict, "json", param)


def _parsed(schema: Any) -> Any:
    try:
        return checks.parse_json(schema, "it") if isinstance(schema, str) else schema
    except RequestError as error:
        raise ValueError(str(error)) from None


def _short(choices: list[str]) -> list[str]:
    if sum(map(len, choices)) + len(choices) > checks.MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"together they have more than {checks.MAX_SCHEMA_CHARACTERS} characters")
    return choices


SchemaOrText = Annotated[JsonObject, BeforeValidator(_parsed, json_schema_input_type=Json | str)]
Source = Annotated[
    str, Field(max_length=checks.MAX_SCHEMA_CHARACTERS), AfterValidator(checks.encodable)
]
Choices = Annotated[list[Text], Field(min_length=1, fail_fast=True), AfterValidator(_short)]


class JsonSchemaFormat(Checked):
    content: JsonObject = Field(alias="schema")
    strict: bool = True


class ResponseFormat(Checked):
    model_config = ConfigDict(serialize_by_alias=True)

    type: Annotated[Literal["text", "json_object", "json_schema"], ANY_CASE]
    json_schema: JsonSchemaFormat | None = None
    content: JsonObject | None = Field(None, alias="schema", description="As llama-server's.")

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        if self.content is not None:
            if self.type == "text" or self.json_schema:
                raise ValueError("schema goes with neither the type text nor a json_schema object")
        elif (self.type == "json_schema") != (self.json_schema is not None):
            why = "the type json_schema goes with a json_schema object, and no other does"
            raise ValueError(why)
        return self

    def schemas(self) -> list[Schema]:
        if given := self.json_schema:
            return [json_schema(given.content, given.strict, "response_format")]
        if self.type == "text":
            return []
        return [json_schema(self.content or ANY_OBJECT, True, "response_format")]


class StructuredOutputs(Checked):
    """vLLM's form. Give one of the fields."""

    content: SchemaOrText | None = Field(None, alias="json")
    json_object: bool = False
    regex: Source | None = None
    choice: Choices | None = None
    grammar: Source | None = Field(None, description="Lark or GBNF.")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _supported(cls, fields: Any) -> Any:
        for name in ("structural_tag", "whitespace_pattern", "disable_additional_properties"):
            if isinstance(fields, dict) and fields.get(name):
                raise ValueError(f"{name} is not supported here")
        return fields

    def schemas(self) -> list[Schema]:
        found = constraints(
            "structured_outputs.", self.content, self.regex, self.choice, self.grammar
        )
        return found + [json_schema(ANY_OBJECT, True, "structured_outputs")] * self.json_object


def constraints(
    prefix: str, json: Json | None, regex: str | None, choice: list[str] | None, grammar: str | None
) -> list[Schema]:
    """Return those of vLLM's four constraints that are given. `prefix` begins their fields."""
    found = []
    if json is not None:
        found.append(json_schema(json, True, f"{prefix}json"))
    if regex is not None:
        found.append(Schema(regex, True, "regex", f"{prefix}regex"))
    if choice is not None:
        found.append(Schema(json_text(choice), True, "choice", f"{prefix}choice"))
    if grammar is not None:
        found.append(Schema(grammar, True, "grammar", f"{prefix}grammar"))
    return found
