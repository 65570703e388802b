"""What holds for all the APIs alike."""

import http.client
import json
import socket

import pytest

from tests.support.scripted import WEATHER
from tests.support.server import Client

FUNCTION = WEATHER["function"]
CITY = {"city": "Oslo"}


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


CONVERSATION = {
    "/v1/chat/completions": {
        "tools": [WEATHER],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": parts("text", "Hello.", "Weather?")},
            {
                "role": "assistant",
                "content": "Wait.",
                "reasoning": "Hm.",
                "tool_calls": [
                    {"id": "c", "function": {"name": "weather", "arguments": json.dumps(CITY)}}
                ],
            },
            {"role": "tool", "tool_call_id": "c", "content": "wet"},
            {"role": "developer", "content": "It is noon."},
            {"role": "user", "content": "So?"},
        ],
    },
    "/v1/responses": {
        "tools": [{"strict": False, **FUNCTION, "type": "function"}],
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": parts("input_text", "Hello.", "Weather?")},
            {"type": "reasoning", "content": parts("reasoning_text", "Hm.")},
            {"role": "assistant", "content": parts("output_text", "Wait.")},
            {
                "type": "function_call",
                "call_id": "c",
                "name": "weather",
                "arguments": json.dumps(CITY),
            },
            {"type": "function_call_output", "call_id": "c", "output": "wet"},
            {"role": "developer", "content": "It is noon."},
            {"role": "user", "content": "So?"},
        ],
    },
    "/v1/messages": {
        "tools": [
            {
                "input_schema": FUNCTION["parameters"],
                "description": FUNCTION["description"],
                "name": "weather",
            }
        ],
        "system": parts("text", "x-anthropic-billing-header: cc_version=2; cch=1;", "Be brief."),
        "messages": [
            {"role": "user", "content": parts("text", "Hello.", "Weather?")},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                    *parts("text", "Wait."),
                    {"type": "tool_use", "id": "c", "name": "weather", "input": CITY},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "wet"}],
            },
            {"role": "system", "content": "It is noon."},
            {"role": "user", "content": "So?"},
        ],
    },
    "/api/chat": {
        "tools": [WEATHER],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hello.\nWeather?"},
            {
                "role": "assistant",
                "content": "Wait.",
                "thinking": "Hm.",
                "tool_calls": [{"function": {"name": "weather", "arguments": CITY}}],
            },
            {"role": "tool", "tool_name": "weather", "content": "wet"},
            {"role": "system", "content": "It is noon."},
            {"role": "user", "content": "So?"},
        ],
    },
}
TEXTS = {
    "/v1/chat/completions": lambda reply: reply["choices"][0]["message"]["content"],
    "/v1/responses": lambda reply: reply["output"][0]["content"][0]["text"],
    "/v1/messages": lambda reply: reply["content"][0]["text"],
    "/api/chat": lambda reply: reply["message"]["content"],
}


def test_the_same_conversation_gives_the_same_tokens(served):
    """Each API in turn fills a cache of its own, in which chat then finds its whole prompt."""
    shared = {
        "max_tokens": 8,
        "seed": 3,
        "stream": False,
        "allowed_token_ids": list(range(260, 300)),
    }
    chat = CONVERSATION["/v1/chat/completions"] | shared
    found = []
    for path, body in CONVERSATION.items():
        status, reply = served.call(path, body | shared | {"cache_salt": path})
        assert status == 200, reply
        usage = served.call("/chat", chat | {"cache_salt": path})[1]["usage"]
        found.append((TEXTS[path](reply), usage["prompt_tokens_details"]["cached_tokens"]))
    assert len(set(found)) == 1 and len(found[0][0]) == 8
    assert found[0][1] > usage["prompt_tokens"] - 33


def shape(error):
    if isinstance(error["error"], str):
        return "ollama"
    return "anthropic" if error.get("type") == "error" else "openai"


@pytest.mark.parametrize(
    ("path", "dialect"),
    [("/v1/responses", "openai"), ("/v1/messages", "anthropic"), ("/api/chat", "ollama")],
)
def test_every_error_has_the_callers_shape(served, path, dialect):
    answers = [
        served.call(path, b"{"),
        Client(served.port).call(path, b"{}", headers={"x-api-key": "wrong"}),
        served.call(f"{path}/nowhere"),
        served.call(path, method="PUT"),
        served.call(path, b"", headers={"Content-Length": str(10**9)}),
    ]
    assert [(status, shape(error)) for status, error in answers] == [
        (status, dialect) for status in (400, 401, 404, 405, 413)
    ]


@pytest.mark.parametrize("head_alone", [False, True])
@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http2_is_declined(served, head_alone, chunked):
    body = b'{"prompt": "My dog"}'
    length = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {len(body)}"
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if chunked else body
    lines = ["POST /tokenize HTTP/1.1", f"x-api-key: {served.key}", length, "Upgrade: h2c"]
    lines += ["Connection: Upgrade, HTTP2-Settings", "HTTP2-Settings: AAEAAEAA"]
    head = "\r\n".join([*lines, "", ""]).encode()
    with socket.create_connection(("127.0.0.1", served.port)) as connection:
        for _ in range(2):  # the connection stays usable
            for packet in (head, body) if head_alone else (head + body,):
                connection.sendall(packet)
                assert served.healthy()  # by now the server has read the packet
            (response := http.client.HTTPResponse(connection)).begin()
            assert (response.status, json.load(response)["count"]) == (200, 3)
