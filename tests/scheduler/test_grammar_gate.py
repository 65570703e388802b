from minivllm.scheduler.grammar_gate import GrammarGate
from minivllm.scheduler.tracker import RequestTracker
from minivllm.wire.messages import Compiled, Grammar
from tests.support.simulator import tokenized_request


def test_the_answer_for_a_discarded_grammar_lets_nothing_through():
    request = tokenized_request("a", [1])
    request.grammar = Grammar("", "")
    [sequence] = RequestTracker().add(request, 0).values()
    sent = []
    gate = GrammarGate(sent.append)
    gate.is_ready(sequence)
    gate.release(sequence)
    gate.is_ready(sequence)
    stale, _, fresh = sent
    for message in (stale, fresh):
        gate.on_compiled(Compiled("worker", "a", message.ticket, None))
        assert gate.is_ready(sequence) == (message is fresh)
