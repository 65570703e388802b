import socket

import pytest

GOOD = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
BAD_FIELDS = {
    "prompt": [
        None,
        "",
        [],
        5,
        {},
        [-1],
        [2**70],
        [49152],
        [1.5],
        [True],
        [1, "a"],
        "\ud800",
        ["a", ""],
        [[1], []],
        ["a"] * 2049,
        ["a", [49152]],
    ],
    "max_tokens": [-1, 2**70, 1.5, "3", True, 1024],
    "temperature": [-1, 1e9, float("nan"), float("inf"), "hot", 10**400],
    "top_k": [-2, 2**70, 0.5],
    "top_p": [-0.1, 1.1, float("nan")],
    "seed": [2**64, -(2**63) - 1, "x"],
    "stop": ["", [""], [1], ["a"] * 65, "a" * 257, "\udc00"],
    "stop_sequences": [[1]],
    "stream": ["yes"],
    "stream_options": [[]],
    "ignore_eos": ["yes"],
    "model": [5],
    "n": [0, 129, 1.5],
    "logprobs": [-1, 21, "5"],
    "logit_bias": [{"x": 1}, {"-1": 1}, {"5": 101}, {"5": True}, {"49152": 1}, {"9" * 30: 1}, []],
    "frequency_penalty": [2.5, float("nan")],
    "presence_penalty": [-2.5],
    "repetition_penalty": [0, 1e9],
    "min_p": [-0.1, 1.1],
    "echo": [1],
    "max_completion_tokens": [-1],
    "response_format": ["json", {"type": "xml"}, {"type": "json_schema"}],
    "best_of": [2],
    "suffix": ["x"],
    "tools": [[{"function": {"name": "f"}}]],
}
BAD_BODIES = {
    b"": "not valid JSON",
    b'{"prompt": "a",}': "line 1 column",
    b"\xff\x00\xfe": "not valid JSON",
    b'["prompt"]': "must be a JSON object",
    b"[" * 10**6: "nested too deeply",
    b'{"user": ' + b"[" * 70 + b"]" * 70 + b"}": "the limit is 64 levels",
    b'{"seed": ' + b"9" * 10**5 + b"}": "not valid JSON",
}


def refusal(server, path, body=None, **more):
    with server.open(path, body, **more) as response:
        assert response.headers["x-request-id"]
    status, reply = server.call(path, body, **more)
    assert list(reply["error"]) == ["message", "type", "code", "param"]
    return status, reply["error"]


@pytest.fixture
def bystander(server):
    """A stream beside the bad requests ends with its usual text, on the same worker."""
    worker, stream = server.stats()["workers"], server.stream("Once", **GOOD)
    first = next(stream)
    yield
    text = "".join(event["token"] for event in [first, *stream])
    assert text == server.generate("Once", **GOOD)["text"]
    assert server.stats()["workers"] == worker


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
def test_a_bad_field_is_named(server, bystander, path):
    for name, values in BAD_FIELDS.items():
        for value in values:
            status, error = refusal(server, path, {"prompt": "a", "stream": True, name: value})
            assert (status, error["param"]) == (400, name), value
            assert name in error["message"]


def test_a_bad_body_is_explained(server, bystander):
    for body, cause in BAD_BODIES.items():
        status, error = refusal(server, "/generate", body)
        assert status == 400 and cause in error["message"], error
    status, error = refusal(server, "/generate", {"prompt": "word " * 10**6})
    assert (status, error["code"]) == (400, "context_length_exceeded")


def test_a_body_over_the_limit_is_refused_before_it_is_sent(server):
    status, error = refusal(server, "/generate", b"", headers={"Content-Length": str(10**9)})
    assert (status, error["code"]) == (413, "body_too_large")


def test_a_chunked_body_is_refused_at_the_limit(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
        connection.sendall(b"800001\r\n" + b" " * 0x800001 + b"\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_unknown_routes_and_methods_answer_in_json(server):
    assert refusal(server, "/nowhere")[0] == 404
    status, error = refusal(server, "/generate")
    assert (status, error["code"]) == (405, "method_not_allowed")
