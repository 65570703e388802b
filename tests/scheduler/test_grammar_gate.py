from minivllm.scheduler.grammar_gate import GrammarGate
from minivllm.scheduler.tracker import RequestTracker
from minivllm.wire.messages import Compiled, Grammar
from tests.support.simulator import task


def test_the_answer_to_a_discarded_order_lets_nothing_through():
    asked, orders = task("a", [1]), []
    asked.grammar = Grammar("", "")
    gate, [sequence] = GrammarGate(orders.append), RequestTracker().enter(asked, 0)
    gate.passes(sequence)
    gate.release(sequence)
    gate.passes(sequence)
    stale, _, fresh = orders
    for order in (stale, fresh):
        gate.on_message(Compiled("worker", "a", order.ticket, None))
        assert gate.passes(sequence) == (order is fresh)
