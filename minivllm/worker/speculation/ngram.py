"""Propose the tokens that followed an earlier occurrence of the sequence's last tokens.

Every lookup is later compared with the reply, whether or not it was drafted. So the chance that a
match goes on is learned without spending a row, and a draft is only as long as its chances pay for.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from minivllm.wire.messages import SchedulerOutput
from minivllm.worker.sequence_state import SequenceState
from minivllm.worker.speculation.proposal import DraftProposal

# The chance that a match goes on, by its length, until it is learned. The last is for any longer.
PRIOR = (0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.8, 0.9)
LONGEST = len(PRIOR) - 1
PRIOR_WEIGHT, MAX_WEIGHT = 3, 48  # in observations; past the most, older ones fade
RECENT = 0xFF  # a mask of the last tokens, whose hits show whether a reply is copying
HITS_PER_LEVEL = 3
LEVELS = RECENT.bit_count() // HITS_PER_LEVEL + 1
DECAY = 0.9  # of a sequence's counts, for each draft


@dataclass(slots=True)
class Chance:
    value: float
    weight: int = PRIOR_WEIGHT

    def observe(self, hit: bool) -> None:
        self.weight += self.weight < MAX_WEIGHT
        self.value += (hit - self.value) / self.weight


@dataclass(slots=True)
class Lookup:
    """A sequence's latest match, and how its earlier ones fared."""

    text: str = ""  # a character for each token, since nothing in Python searches faster than `str`
    start: int = 0  # where the match ends, and so where its continuation starts
    length: int = 0
    drafted: int = 0
    hits: int = 0  # a bit for each recent token, set if the lookup foresaw it
    accepted: float = 3  # a head start: the first few wrong drafts do not begin a pause
    verified: float = 3


class NgramProposer:
    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[SequenceState, Lookup] = WeakKeyDictionary()
        # By how much a reply has copied of late, and then by the length of the match.
        self._chances = [
            [Chance(1 - (1 - p) / (1 + level / 2)) for p in PRIOR] for level in range(LEVELS)
        ]

    def propose(self, proposals: list[DraftProposal], step: SchedulerOutput) -> None:
        expected = float(len(step.decodes))  # tokens from this step
        rows = 0
        for proposal in proposals:
            lookup = self._look_up(proposal.sequence)
            gains = self._gains(lookup, proposal.limit, step.min_acceptance)
            if len(gains) == 1:
                continue
            speeds = [(expected + g) / step.draft_costs[rows + n] for n, g in enumerate(gains)]
            least = 0 if step.min_acceptance else 1
            count = max(range(least, len(gains)), key=speeds.__getitem__)
            for token in _continuation(proposal.sequence.tokens, lookup.start, count):
                if not proposal.append(token):
                    break
            lookup.drafted = len(proposal.tokens)
            expected += gains[lookup.drafted]
            rows += lookup.drafted

    def forget(self, blocks: list[int]) -> None:
        """Do nothing: n-gram lookup keeps no state in blocks."""

    def _look_up(self, sequence: SequenceState) -> Lookup:
        if not (lookup := self._lookups.get(sequence)):
            lookup = self._lookups[sequence] = Lookup()
        known = len(lookup.text)
        lookup.text += "".join([chr(token % sys.maxunicode) for token in sequence.tokens[known:]])
        self._learn(lookup, known)
        lookup.start, lookup.length = longest_match(lookup.text)
        lookup.drafted = 0
        return lookup

    def _learn(self, lookup: Lookup, known: int) -> None:
        """Compare the last match's continuation with the tokens that came after the `known`."""
        text = lookup.text
        chances = self._chances_of(lookup)
        right = 0
        while lookup.length and known + right < len(text):
            hit = text[lookup.start + right] == text[known + right]
            chances[min(lookup.length + right, LONGEST)].observe(hit)
            if not hit:
                break
            right += 1
        missed = known + right < len(text)
        lookup.hits = (((lookup.hits + 1 << right) - 1) << missed) & RECENT
        if lookup.drafted:
            lookup.accepted = DECAY * lookup.accepted + min(right, lookup.drafted)
            lookup.verified = DECAY * lookup.verified + min(right + 1, lookup.drafted)

    def _gains(self, lookup: Lookup, limit: int, min_acceptance: float) -> list[float]:
        """Return how many tokens a draft should gain, by its length from 0 up."""
        gains = [0.0]
        chances = self._chances_of(lookup)
        paused = lookup.accepted < min_acceptance * lookup.verified
        if not lookup.length or (paused and chances[lookup.length].value < min_acceptance):
            return gains
        chance = 1.0
        for length in range(lookup.length, lookup.length + limit):
            chance *= chances[min(length, LONGEST)].value
            gains.append(gains[-1] + chance)
        return gains

    def _chances_of(self, lookup: Lookup) -> list[Chance]:
        return self._chances[lookup.hits.bit_count() // HITS_PER_LEVEL]


def longest_match(text: str) -> tuple[int, int]:
    """Return the end and the length of the latest of the longest earlier copies of text's end."""
    found = (0, 0)
    end = len(text) - 1
    for length in range(1, LONGEST + 1):
        if (at := text.rfind(text[-length:], 0, end)) < 0:
            break
        end = at + length  # no longer match ends later
        found = (end, length)
    return found


def _continuation(tokens: list[int], start: int, count: int) -> Iterator[int]:
    """A match that runs into the end of the tokens is a loop, so it goes round."""
    return (tokens[start + index % (len(tokens) - start)] for index in range(count))
