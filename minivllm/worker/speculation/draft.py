"""Propose with a draft model, which samples with the sequence's own noise and so tends to agree.

It reads a sequence only when asked for draft tokens, so that it costs nothing while speculation is
paused. Its keys and values have pools of their own, under the ids of cache group 0, which a
sequence keeps to its end. Its recurrent state, if it has any, is in a `StateSlot`.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.wire.messages import SchedulerOutput
from minivllm.worker.cache_layout import DRAFT_SLOTS, PRIVATE
from minivllm.worker.loading import LoadedModel
from minivllm.worker.sequence_state import SequenceState
from minivllm.worker.speculation.proposal import DraftProposal
from minivllm.worker.speculation.state_slot import StateSlot


@dataclass
class DraftState:
    """How much of a sequence the draft model has computed."""

    num_computed: int = 0  # from the sequence's own tokens
    unverified: list[int] = field(default_factory=list)  # draft tokens computed after those
    block_hashes: list[int] = field(default_factory=list)
    slot: StateSlot | None = None

    def block_hash(self, index: int, tokens: list[int]) -> int:
        while (count := len(self.block_hashes)) <= index:
            own = tokens[count * BLOCK_SIZE : (count + 1) * BLOCK_SIZE]
            self.block_hashes.append(hash((*self.block_hashes[-1:], *own)))
        return self.block_hashes[index]


class DraftModelProposer:
    def __init__(self, draft: LoadedModel) -> None:
        self._draft = draft
        self._recurrent = PRIVATE in draft.layout.groups
        self._states: WeakKeyDictionary[SequenceState, DraftState] = WeakKeyDictionary()
        self._contents: dict[int, int] = {}  # the hash of each full block in the draft's pool

    def propose(self, proposals: list[DraftProposal], step: SchedulerOutput) -> None:
        batch = self._draft.batch
        fitting = [p for p in proposals if len(p.sequence.tokens) + p.limit <= batch.max_length]
        active = self._catch_up([each for each in fitting if self._follow(each.sequence)])
        while active:
            batch.clear()
            for proposal in active:
                position = len(proposal.sequence.tokens) + len(proposal.tokens) - 1
                self._add_tokens(proposal, proposal.tokens[-1:], position)
                self._add_sample(proposal)
            sampled = self._draft.runner.start().wait().tokens
            for proposal in active:
                self._states[proposal.sequence].unverified.append(proposal.tokens[-1])
            active = [p for p, token in zip(active, sampled, strict=True) if p.append(token)]

    def forget(self, blocks: list[int]) -> None:
        for block in blocks:
            self._contents.pop(block, None)

    def _follow(self, sequence: SequenceState) -> bool:
        """Give a sequence its `DraftState`. Return False if that needs a slot, and none is free."""
        state = self._states.setdefault(sequence, DraftState())
        if self._recurrent and not state.slot:
            taken = {each.slot.number for each in self._states.values() if each.slot}
            if len(taken) == DRAFT_SLOTS:
                return False
            state.slot = StateSlot(min(set(range(DRAFT_SLOTS)) - taken))
        return True

    def _catch_up(self, proposals: list[DraftProposal]) -> list[DraftProposal]:
        """Compute what the draft model lacks, and return the proposals that want a second token.

        This runs one pass at most, so that a long prompt holds up no step for long.
        """
        batch = self._draft.batch
        batch.clear()
        states = {proposal: self._resume(proposal.sequence) for proposal in proposals}
        ends: dict[DraftProposal, int] = {}
        caught_up = []
        lag = {p: len(p.sequence.tokens) - state.num_computed for p, state in states.items()}
        for proposal in sorted(proposals, key=lag.__getitem__):
            tokens = proposal.sequence.tokens
            start = states[proposal].num_computed
            if chunk := tokens[start : start + len(batch.tokens) - batch.row_count]:
                self._add_tokens(proposal, chunk, start)
                ends[proposal] = start + len(chunk)
                if ends[proposal] == len(tokens):
                    self._add_sample(proposal)
                    caught_up.append(proposal)
        sampled = self._draft.runner.start().wait().tokens if ends else []
        for proposal, end in ends.items():
            states[proposal].num_computed = end
        return [p for p, token in zip(caught_up, sampled, strict=True) if p.append(token)]

    def _resume(self, sequence: SequenceState) -> DraftState:
        """Count as computed the accepted draft tokens, and blocks that another sequence filled."""
        state = self._states[sequence]
        last = len(sequence.tokens) - 1  # always computed again, for its logits
        for token in state.unverified:
            if state.num_computed >= last or token != sequence.tokens[state.num_computed]:
                break
            state.num_computed += 1
        state.num_computed = min(state.num_computed, last)
        state.unverified = []
        if state.slot:  # another sequence's keys and values come without its recurrent state
            return state
        for index in range(max(0, len(state.block_hashes) - 1), last // BLOCK_SIZE):
            block = sequence.tables.full.item(index)
            block_hash = state.block_hash(index, sequence.tokens)
            end = (index + 1) * BLOCK_SIZE
            if end > state.num_computed and self._contents.get(block) != block_hash:
                break
            self._contents[block] = block_hash
            state.num_computed = max(state.num_computed, end)
        return state

    def _add_tokens(self, proposal: DraftProposal, tokens: list[int], start: int) -> None:
        sequence, end = proposal.sequence, start + len(tokens)
        table = sequence.tables.full[: (end - 1) // BLOCK_SIZE + 1]
        self.forget(table[start // BLOCK_SIZE :].tolist())
        if slot := self._states[sequence].slot:
            own = slot.table(start, end, len(sequence.tokens) - 1)
            table = np.stack([own if g == PRIVATE else table for g in self._draft.layout.groups])
        size = self._draft.vocabulary  # the two vocabularies may be padded to different sizes
        self._draft.batch.add_prefill([token % size for token in tokens], start, table)

    def _add_sample(self, proposal: DraftProposal) -> None:
        if adjustment := proposal.adjustments[-1]:
            adjustment = adjustment.resized(self._draft.vocabulary)
        proposal.sequence.add_sample(self._draft.batch, adjustment, draft=True)
