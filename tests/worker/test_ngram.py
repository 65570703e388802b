"""What n-gram lookup drafts, for replies that are known in advance and steps of a known cost."""

import random

import pytest

from minivllm.wire import messages as m
from minivllm.worker.sequence_state import SequenceState
from minivllm.worker.speculation.ngram import NgramProposer, longest_match
from minivllm.worker.speculation.proposal import DraftProposal

FOUR_BITS = [1, 1.05, 1.1, 1.2, 1.5, 1.65, 1.8, 1.9]  # a step's cost, by its draft tokens
PICK = random.Random(0)
SOURCE = PICK.choices(range(500), k=150)
EDITED = [999 if at % 30 == 5 else token for at, token in enumerate(SOURCE)]


def noise(kinds):
    """Tokens that often match earlier ones, and go on alike only by chance."""
    return random.Random(kinds).choices(range(kinds), k=600)


def speedup(prompt, reply, costs, proposer=None):
    proposer = proposer or NgramProposer()
    new = m.NewSequence("a/0", prompt, len(prompt), m.Sampling(0, 0, 1, 0), True, 0, 0)
    sequence = SequenceState(new, None, [])
    step = m.SchedulerOutput(1, [], [], {}, ["a/0"], [], {"a/0": 7}, costs, min_acceptance=0.5)
    spent = 0
    while left := reply[len(sequence.tokens) - len(prompt) :]:
        proposer.propose([proposal := DraftProposal(sequence, 7, ())], step)
        drafts = proposal.tokens
        accepted = max(n for n in range(len(drafts) + 1) if drafts[:n] == left[:n])
        sequence.tokens += left[: accepted + 1]
        spent += costs[len(drafts)]
    return len(reply) / spent


def test_an_edit_gains_even_after_a_reply_that_did_not():
    proposer = NgramProposer()
    speedup([1], noise(30), FOUR_BITS, proposer)
    assert speedup(SOURCE, EDITED, FOUR_BITS, proposer) > 2.2


@pytest.mark.parametrize("kinds", [2, 4, 10, 30, 300])
@pytest.mark.parametrize("costs", [FOUR_BITS, [1 + count / 2 for count in range(8)]])
def test_matches_by_chance_lose_under_three_percent(kinds, costs):
    assert speedup([1], noise(kinds), costs) > 0.97


def test_nothing_is_drafted_where_a_row_costs_a_step():
    assert speedup(SOURCE, EDITED, [1 + count for count in range(8)]) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a", (0, 0)),
        ("abcb", (2, 1)),
        ("ab1ab2ab", (5, 2)),  # the latest
        ("xab1ab2xab", (3, 3)),  # unless an earlier one is longer
        ("a" * 12, (11, 8)),
    ],
)
def test_where_a_match_ends_and_how_long_it_is(text, expected):
    assert longest_match(text) == expected
