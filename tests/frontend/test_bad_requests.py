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
    "allowed_token_ids": [[], [-1], [49152], "5"],
    "stop_token_ids": [[2**70], [1.5]],
    "repeat_last_n": [-2],
    "repeat_penalty": [0],
    "n_predict": [-3],
    "cache_salt": [5, "\ud800", "a" * 1025],
    "guided_json": ["{", []],
    "guided_choice": [[], [1]],
    "structured_outputs": [{"regex": 5}, {"structural_tag": "x"}],
    "lora": [[{"id": 0, "scale": 1}]],
    "mirostat": [2],
    "include_reasoning": [False],
    "documents": [[{"text": "a"}]],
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
    pid, stream = server.stats()["workers"][0]["pid"], server.stream("Once", **GOOD)
    first = next(stream)
    yield
    text = "".join(event["token"] for event in [first, *stream])
    assert text == server.generate("Once", **GOOD)["text"]
    assert server.stats()["workers"][0]["pid"] == pid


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


USER = {"role": "user", "content": "a"}
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_ELSEWHERE = [
    ("/chat", "messages", None, "is required"),
    ("/chat", "messages", [], "at least 1"),
    ("/chat", "messages", [USER] * 8193, "at most 8192"),
    ("/chat", "messages", ["a"], "messages[0]: Input should be an object"),
    ("/chat", "messages", [USER, {"role": "robot", "content": "a"}], "messages[1].role"),
    ("/chat", "messages", [{"role": "user"}], "needs content"),
    ("/chat", "messages", [USER | {"content": "\ud800"}], "lone surrogate"),
    ("/chat", "messages", [USER | {"content": [{"type": "image_url"}]}], "image_url is required"),
    ("/chat", "messages", [USER | {"content": [{"type": "input_audio"}]}], "'input_audio' is not"),
    ("/chat", "tools", [TOOL, TOOL], "the same name"),
    ("/chat", "tools", [TOOL] * 513, "at most 512"),
    ("/chat", "tools", [{"function": {"name": "a\nb"}}], "tools[0].function.name"),
    (
        "/chat",
        "tools",
        [{"function": {"name": "f", "parameters": {"type": "string"}, "strict": True}}],
        "an object",
    ),
    ("/chat", "tools", [{"function": {"name": "f", "parameters": {"a": "\ud800"}}}], "surrogate"),
    ("/chat", "tool_choice", "required", "does not have"),
    ("/chat", "tool_choice", TOOL, "does not have"),
    ("/chat", "tool_choice", 5, "must be none, auto, required"),
    ("/chat", "top_logprobs", 2, "needs logprobs"),
    ("/chat", "echo", True, "not supported"),
    ("/chat", "functions", [{"name": "f"}], "not supported"),
    ("/chat", "chat_template_kwargs", {"messages": []}, "must not set"),
    ("/embeddings", "input", "", "empty"),
    ("/embeddings", "input", [5] * 1025, "1024"),
    ("/embeddings", "dimensions", 577, "have 576"),
    ("/embeddings", "encoding_format", "hex", "'float' or 'base64'"),
    ("/tokenize", "prompt", "a", "either it or messages"),
    ("/detokenize", "tokens", [49152], "outside the vocabulary"),
]


def test_bad_fields_of_the_other_routes(server, bystander):
    for path, name, value, cause in BAD_ELSEWHERE:
        status, error = refusal(server, path, {"messages": [USER], "input": "a", name: value})
        assert (status, error["param"]) == (400, name) and cause in error["message"], error


def test_limits_on_a_whole_request(server, bystander):
    assert (
        "at most 2048"
        in refusal(server, "/generate", {"prompt": ["a"] * 17, "n": 128})[1]["message"]
    )
    echoed = {"prompt": [5] * 1000, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0}
    assert "split the request" in refusal(server, "/generate", echoed)[1]["message"]


def test_a_bad_schema_is_a_400_before_any_event(server, bystander):
    for schema, cause in [
        ({"type": "banana"}, "Invalid type: banana"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#"}, "no text can satisfy it"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "unsatisfiable"),
        ({"minimum": float("nan")}, "response_format"),
        ({"description": "a" * 2**19}, "more than 524288"),
    ]:
        shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        body = {"messages": [USER], "response_format": shape, "stream": True, "n": 2}
        status, error = refusal(server, "/v1/chat/completions", body)
        assert (status, error["param"]) == (400, "response_format") and cause in error["message"], (
            error
        )


def test_large_legal_requests_are_served(server, bystander):
    text = "é 1" * 10_000
    status, reply = server.call("/tokenize", {"prompt": text, "return_token_strs": True})
    assert status == 200 and reply["count"] == len(reply["token_strs"]) >= 30_000
    assert server.call("/detokenize", {"tokens": reply["tokens"] * 10})[1]["prompt"] == text * 10
    fields = {"temperature": 2, "seed": 1, "max_tokens": 8, "user": "a" * 7_000_000}
    few = server.generate("a", allowed_token_ids=[263, 500, 49151], **fields)["text"]
    assert server.generate("a", allowed_token_ids=[263, 500, 49151] * 99, **fields)["text"] == few
