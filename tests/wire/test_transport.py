import msgpack
import pytest

from minivllm import SettingsError
from minivllm.wire import codec
from minivllm.wire import messages as m
from minivllm.wire.folder import RunFolder
from minivllm.wire.transport import Transport
from tests.support.server import eventually, free_port


def test_nested_messages_are_plain_msgpack():
    new = m.NewSequence("a", [1, 2], 2, m.Sampling(0.5, 0, 1.0, 2**64 - 1), True, 1, 0)
    step = m.SchedulerOutput(1, ["b"], [new], {"a": [3]}, [], [m.Prefill("a", 0, 2)])
    assert codec.decode(codec.encode(step)) == step
    assert msgpack.unpackb(codec.encode(step))["prefills"] == [
        {"@": "Prefill", "id": "a", "start": 0, "length": 2}
    ]


def test_only_messages_travel():
    with pytest.raises(TypeError, match="type object is unsupported"):
        codec.encode(m.Stats(True, {"x": object()}))


def test_a_field_of_the_wrong_type_is_refused():
    with pytest.raises(ValueError, match=r"Expected `int`, got `str` - at `\$.choices\[0\]`"):
        codec.decode(codec.encode(m.Abort("a", ["0"])))


@pytest.mark.parametrize("choice", [2**64, -(2**63) - 1, "\ud800", "0", 0.5, None, object()])
def test_check_refuses_what_a_round_trip_does(choice):
    message = m.Abort("a", [choice])
    with pytest.raises((ValueError, TypeError, OverflowError)):
        codec.decode(codec.encode(message))
    with pytest.raises((ValueError, TypeError, OverflowError)):
        codec.check(message)


def test_sends_wait_in_order_for_a_receiver_that_starts_late():
    folder = RunFolder(free_port())
    received = []
    sent = [m.Discard(str(number)) for number in range(5000)]  # past ZeroMQ's usual limit
    with folder.claim("early"), folder.claim("late"):
        early = Transport(folder, "early")
        early.send_all(("late", message) for message in sent)
        late = Transport(folder, "late")
        eventually(lambda: received.extend(late.receive_waiting()) or len(received) == len(sent))
        early.close()
        late.close()
    assert received == sent
    assert not folder.path.exists()


def test_a_name_has_one_owner():
    folder = RunFolder(free_port())
    with folder.claim("a"), pytest.raises(SettingsError, match="another minivllm"):
        folder.claim("a").__enter__()


def test_a_folder_that_others_can_open_is_refused():
    folder = RunFolder(free_port())
    folder.path.mkdir()
    folder.path.chmod(0o755)
    with pytest.raises(SettingsError, match="only you can open"):
        folder.claim("a").__enter__()
    folder.path.rmdir()
