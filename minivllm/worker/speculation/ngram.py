"""Propose the tokens that followed an earlier occurrence of the sequence's last tokens."""

import sys
from weakref import WeakKeyDictionary

from minivllm.worker.sequence_state import SequenceState
from minivllm.worker.speculation.proposal import DraftProposal

# Lengths of a match, each with the most draft tokens that it earns.
MATCHES = ((6, 16), (3, 4), (2, 2))


class NgramProposer:
    def __init__(self) -> None:
        # A character for each token, since nothing in Python searches faster than `str`.
        self._texts: WeakKeyDictionary[SequenceState, str] = WeakKeyDictionary()

    def propose(self, proposals: list[DraftProposal]) -> None:
        for proposal in proposals:
            tokens = proposal.sequence.tokens
            text = self._texts.get(proposal.sequence, "")
            text += "".join(chr(token % sys.maxunicode) for token in tokens[len(text) :])
            self._texts[proposal.sequence] = text
            start, count = _continuation(text)
            for index in range(count):
                # A match that runs into the end of the text is a loop, so it goes round.
                if not proposal.append(tokens[start + index % (len(tokens) - start)]):
                    break

    def forget(self, blocks: list[int]) -> None:
        """Do nothing: n-gram lookup keeps no state in blocks."""


def _continuation(text: str) -> tuple[int, int]:
    """Return where the latest of the longest matches ends, and how many tokens to take there."""
    found = (0, 0)
    end = len(text) - 1
    for length, count in reversed(MATCHES):
        if (at := text.rfind(text[-length:], 0, end)) < 0:
            break
        end = at + length  # no longer match ends later
        found = (end, count)
    return found
