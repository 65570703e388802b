"""Guess with a small model, which draws with the sequence's own noise and so tends to agree.

Its keys and values have a pool of their own, under the same block ids. It reads a sequence only
when asked to guess for it, so that it costs nothing while speculation stands aside.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.worker.loading import LoadedModel
from minivllm.worker.sequence_state import SequenceState
from minivllm.worker.speculation.proposal import DraftProposal


@dataclass
class Reading:
    """How far the draft has come in a sequence."""

    settled: int = 0  # positions that it has computed from the right tokens
    tried: list[int] = field(default_factory=list)  # the candidates that it computed after those
    names: list[int] = field(default_factory=list)  # for each block, a hash of the tokens so far

    def name(self, block: int, tokens: list[int]) -> int:
        while (index := len(self.names)) <= block:
            own = tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]
            self.names.append(hash((*self.names[-1:], *own)))
        return self.names[block]


class DraftModelProposer:
    def __init__(self, draft: LoadedModel) -> None:
        self._draft = draft
        self._readings: WeakKeyDictionary[SequenceState, Reading] = WeakKeyDictionary()
        self._holds: dict[int, int] = {}  # the name of what a block holds, if it is full

    def propose(self, proposals: list[DraftProposal]) -> None:
        batch = self._draft.batch
        active = self._catch_up(
            [g for g in proposals if len(g.sequence.tokens) + g.room <= batch.max_length]
        )
        while active:
            batch.clear()
            for proposal in active:
                position = len(proposal.sequence.tokens) + len(proposal.tokens) - 1
                self._add(proposal, proposal.tokens[-1:], position)
                self._add_sample(proposal)
            sampled = self._draft.runner.start().wait().tokens
            for proposal in active:
                self._readings[proposal.sequence].tried.append(proposal.tokens[-1])
            active = _offer(active, sampled)

    def forget(self, blocks: list[int]) -> None:
        for block in blocks:
            self._holds.pop(block, None)

    def _catch_up(self, proposals: list[DraftProposal]) -> list[DraftProposal]:
        """One pass at most, so that a long prompt holds up no step for long."""
        batch, sampling, reached = (
            self._draft.batch,
            list[DraftProposal](),
            list[tuple[Reading, int]](),
        )
        batch.clear()
        readings = [(proposal, self._resume(proposal.sequence)) for proposal in proposals]
        for proposal, reading in sorted(
            readings, key=lambda p: len(p[0].sequence.tokens) - p[1].settled
        ):
            tokens, start = proposal.sequence.tokens, reading.settled
            if chunk := tokens[start : start + len(batch.tokens) - batch.row_count]:
                self._add(proposal, chunk, start)
                reached.append((reading, start + len(chunk)))
                if start + len(chunk) == len(tokens):
                    self._add_sample(proposal)
                    sampling.append(proposal)
        sampled = self._draft.runner.start().wait().tokens if reached else []
        for reading, position in reached:
            reading.settled = position
        return _offer(sampling, sampled)

    def _resume(self, sequence: SequenceState) -> Reading:
        """Keep the candidates that were right, and the blocks that another sequence has filled."""
        reading, tokens = self._readings.setdefault(sequence, Reading()), sequence.tokens
        last = len(tokens) - 1  # always computed again, for its logits
        for token in reading.tried:
            if reading.settled >= last or token != tokens[reading.settled]:
                break
            reading.settled += 1
        reading.settled, reading.tried = min(reading.settled, last), []
        for index in range(max(0, len(reading.names) - 1), last // BLOCK_SIZE):
            block, name = sequence.table.item(index), reading.name(index, tokens)
            end = (index + 1) * BLOCK_SIZE
            if end > reading.settled and self._holds.get(block) != name:
                break
            self._holds[block], reading.settled = name, max(reading.settled, end)
        return reading

    def _add(self, proposal: DraftProposal, tokens: list[int], start: int) -> None:
        table, size = proposal.sequence.table, self._draft.vocabulary
        end = (start + len(tokens) - 1) // BLOCK_SIZE + 1
        self.forget(table[start // BLOCK_SIZE : end].tolist())
        # The two vocabularies may be padded to different sizes.
        self._draft.batch.add_prefill([token % size for token in tokens], start, table[:end])

    def _add_sample(self, proposal: DraftProposal) -> None:
        adjustment = proposal.adjustments[-1] and proposal.adjustments[-1].resized(
            self._draft.vocabulary
        )
        proposal.sequence.add_sample(self._draft.batch, adjustment, scored=False)


def _offer(proposals: list[DraftProposal], sampled: list[int]) -> list[DraftProposal]:
    """Returns those that want more."""
    return [
        proposal
        for proposal, token in zip(proposals, sampled, strict=True)
        if proposal.offer(token)
    ]
