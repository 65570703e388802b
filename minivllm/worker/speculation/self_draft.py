"""Propose with a 4-bit copy of the model, which works in the model's own KV pool.

It reads the model's keys and values for the prefix, so it needs no prefill. It writes only at
positions that the checking step then computes, so none of its keys and values is ever kept.
"""

from minivllm.wire.messages import SchedulerOutput
from minivllm.worker.loading import LoadedModel
from minivllm.worker.speculation.proposal import DraftProposal


class SelfDraftProposer:
    def __init__(self, copy: LoadedModel) -> None:
        self._copy = copy

    def propose(self, proposals: list[DraftProposal], step: SchedulerOutput) -> None:
        batch = self._copy.batch
        active = proposals
        while active:
            batch.clear()
            for proposal in active:
                sequence = proposal.sequence
                token = (proposal.tokens or sequence.tokens)[-1]
                position = len(sequence.tokens) + len(proposal.tokens) - 1
                batch.add_decode(token, position, sequence.tables.by_pool)
                if sequence.images:
                    sequence.images.follow(batch)
                sequence.add_sample(batch, proposal.adjustments[-1], draft=True)
            sampled = self._copy.runner.start().wait().tokens
            active = [p for p, token in zip(active, sampled, strict=True) if p.append(token)]

    def forget(self, blocks: list[int]) -> None:
        """Do nothing: the copy keeps no state of its own in blocks."""
