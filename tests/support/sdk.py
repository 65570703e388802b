"""Hold a raw reply to the SDK's types and to our own OpenAPI document."""

import functools
import json

import jsonschema
import pydantic
from openai.types.chat import ChatCompletion, ChatCompletionChunk

_adapter = functools.cache(pydantic.TypeAdapter)


def strictly(kind, text):
    """It parses with no coercion, and nothing is lost on the way back to JSON."""
    parsed = kind.model_validate_json(text, strict=True)
    assert json.loads(parsed.model_dump_json(exclude_unset=True)) == json.loads(text)
    return parsed


def typed(kind, content):
    """Parse a member of one of the SDKs' unions, with no coercion."""
    return _adapter(kind).validate_json(json.dumps(content), strict=True)


def chat(client, **fields):
    return strictly(ChatCompletion, client.chat.completions.with_raw_response.create(**fields).text)


def chat_chunks(client, **fields):
    with client.chat.completions.with_streaming_response.create(**fields, stream=True) as response:
        *lines, last = [line[6:] for line in response.iter_lines() if line.startswith("data: ")]
    assert last == "[DONE]"
    return [strictly(ChatCompletionChunk, line) for line in lines]


def assert_described(document, path, content, media="application/json"):
    operation = next(iter(document["paths"][path].values()))
    schema = operation["responses"]["200"]["content"][media]["schema"]
    if media == "text/event-stream":
        schema = schema["properties"]["data"]["contentSchema"]
    jsonschema.validate(content, schema | {"components": document["components"]})
