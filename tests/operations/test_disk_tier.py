"""The disk tier between real processes."""

import psutil

from tests.support import tiny
from tests.support.server import Server, eventually


def test_a_new_worker_reads_what_a_killed_one_wrote(tiny_llama):
    def reply():
        body = {"prompt": tiny.ids(200), "max_tokens": 5, "temperature": 0, "logprobs": 2}
        whole = server.call("/v1/completions", body)[1]
        return whole["usage"]["prompt_tokens_details"]["cached_tokens"], whole["choices"]

    with Server("--model", tiny_llama, "--disk-cache-mb=50") as server:
        server.wait_until_ready()
        cached, expected = reply()
        written = eventually(lambda: server.stats()["cache"]["disk_written_bytes"])
        psutil.Process(server.stats()["workers"][0]["pid"]).kill()
        eventually(lambda: server.stats()["workers"][0]["restarts"])
        assert (cached, reply()) == (0, (192, expected))
        figures = server.settled()["cache"]
    assert (figures["disk_hit_tokens"], figures["disk_total_bytes"]) == (192, 50 << 20)
    assert 0 < figures["disk_read_bytes"] < written == figures["disk_written_bytes"]
    assert written <= figures["disk_used_bytes"]
