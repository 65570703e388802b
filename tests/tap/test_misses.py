"""How the tap shows a `CacheMiss`."""

import pytest
from msgspec.structs import replace

from minivllm.tap.listener import Tapped
from minivllm.tap.recording import Recorder
from minivllm.wire import codec
from minivllm.wire import messages as m
from tests.support.commands import run

LEFT = m.CacheMiss("req-b", "req-a", 41, 900, 32, "It is 10:", "47\n\x1b[2J", "31\n")
SHOWN = {
    r"32 of 900 tokens cached; left req-a at token 41: after 'It is 10:' came '47\n\x1b[2J', "
    r"not '31\n'": LEFT,
    "32 of 900 tokens cached, though it shares 800 with req-a": replace(
        LEFT, position=800, earlier_text=""
    ),
}


@pytest.mark.parametrize("flags", [[], ["--timeline"], ["--type=CacheMiss", "--request=b"]])
@pytest.mark.parametrize("words", SHOWN, ids=["left", "lost"])
def test_a_miss_is_one_line_with_its_text_escaped(tmp_path, capsys, words, flags):
    recorder = Recorder(file := tmp_path / "miss.tap")
    for message in (m.Request("req-b", ["x"], m.SamplingOptions(seed=0)), SHOWN[words]):
        kind = codec.WIRE_NAMES[type(message)]
        recorder.see(Tapped(1.0, m.DETOKENIZER, m.FRONTEND, 0, kind, codec.encode(message)))
    recorder.close()
    code, out, _ = run(capsys, "tap", "--read", file, *flags)
    assert code == 0 and sum(line.endswith(words) for line in out.splitlines()) == 1
