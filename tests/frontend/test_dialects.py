"""A new API is a class and a row in the table: the frontend adds no framing or shape of its own."""

import asyncio

import pytest
from typing_extensions import TypedDict

from minivllm.api.checks import Checked
from minivllm.api.dialects.base import ModelEndpoint, StreamWriter
from minivllm.api.endpoints import ENDPOINTS
from minivllm.frontend.http import openapi, responses
from minivllm.wire.messages import Request, SamplingOptions
from tests.support.frontend import ScriptedFrontend


class Fault(TypedDict):
    fault: str


class SayBody(Checked):
    model: str | None = None
    say: str
    live: bool = False

    def message(self, request_id):
        return Request(request_id, [self.say], SamplingOptions(seed=0))


class Lines(StreamWriter):
    content_type = "text/plain"

    def keep_alive(self):
        return b"ping\n"

    def delta(self, index, delta, prompt_tokens):
        return delta.text.encode() + b"\n"

    def end(self):
        return b"bye\n"


class Say(ModelEndpoint):
    summary = "Say more."
    body_type = SayBody
    reply_type = dict[str, str]
    error_type = Fault

    def reply(self, result):
        return {"said": result[0].text}

    def stream(self, accept):
        return Lines() if self.body.live else None

    @staticmethod
    def error(error):
        return {"fault": error.code}


@pytest.fixture(autouse=True)
def table(monkeypatch):
    monkeypatch.setitem(ENDPOINTS, "/v1/say", Say)


def post(settings=(), **fields):
    return asyncio.run(ScriptedFrontend(**dict(settings)).post("/v1/say", **fields))


def test_replies_and_streams_are_the_dialects():
    assert post(say="x") == (200, b"application/json", b'{"said":"abc"}')
    assert post(say="x", live=True) == (200, b"text/plain", b"a\nb\nc\nbye\n")


def test_keep_alives_are_the_dialects(monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE", 0)
    body = post(say="x", live=True)[2]
    assert b"ping\n" in body and body.replace(b"ping\n", b"") == b"a\nb\nc\nbye\n"


def test_errors_are_the_dialects_even_before_the_body_is_read():
    assert post()[::2] == (400, b'{"fault":"missing_parameter"}')
    assert post({"api_key": "k" * 20}, say="x")[::2] == (401, b'{"fault":"invalid_api_key"}')


def test_the_route_is_described():
    described = openapi.document(keyed=False)["paths"]["/v1/say"]["post"]
    assert "/SayBody" in str(described["requestBody"])
    assert "/Fault" in str(described["responses"]["default"])
