"""The pytest plugin of `make test-fast`: a test is skipped as it starts an engine or a server."""

import pytest

SLOW_STARTS = ["minivllm.local_ring.LocalRing.__init__", "tests.support.server.Server.__init__"]


@pytest.fixture(scope="session", autouse=True)
def skip_slow_starts():
    with pytest.MonkeyPatch.context() as patch:
        for target in SLOW_STARTS:
            patch.setattr(target, lambda *_, **__: pytest.skip("needs an engine: run `make test`"))
        yield
