from minivllm.api.logprobs import text_logprobs
from minivllm.wire.messages import Logprob


def test_tokens_that_read_alike_keep_the_better_and_half_characters_stay_apart():
    top = [(1, b"a", -1.0), (2, b"\xf0", -2.0), (3, b"\xf1", -3.0), (4, b"a", -4.0)]
    found = text_logprobs([Logprob(4, b"a", -4.0, top, 0)])
    assert found["top_logprobs"] == [{"a": -1.0, r"bytes:\xf0": -2.0, r"bytes:\xf1": -3.0}]
    assert found["token_logprobs"] == [-4.0]
