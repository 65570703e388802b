import pytest

from minivllm import RequestError
from minivllm.frontend.http.browsers import BrowserGuard
from minivllm.frontend.keys import Keys
from minivllm.settings import Settings


@pytest.mark.parametrize(
    ("settings", "loopback", "passes"),
    [
        ({}, True, False),
        ({"allowed_hosts": "a.example, LLM.example"}, True, True),
        ({"allowed_hosts": "*"}, True, True),
        ({"api_key": "k"}, True, True),
        ({}, False, True),
        ({"api_key": "k", "allowed_hosts": "a.example"}, False, False),
    ],
)
def test_when_the_host_name_is_checked(settings, loopback, passes):
    guard = BrowserGuard(chosen := Settings(**settings), Keys(chosen.api_key, {}), loopback)
    try:
        guard.check({"method": "POST"}, {"host": "llm.example:8000"})
    except RequestError as error:
        assert not passes and "'llm.example'; add it to allowed_hosts" in str(error)
    else:
        assert passes
