"""A pretend worker's pool for a window or for recurrent layers. A wrong read fails the test."""

from minivllm.wire.messages import SlidingGroup

BLOCK = 4


def window(reach, blocks):
    return SlidingGroup("window", reach, blocks, 100)


def recurrent(blocks):
    return SlidingGroup("recurrent", 1, blocks, 1000)


class SlidingPool:
    def __init__(self, group):
        self.group = group
        self.slots = {}  # by (block, offset): the tokens up to and with that position
        self.tables = {}  # by sequence id, then by index
        self.in_use = range(group.blocks)  # the simulator puts the scheduler's own record here

    def write(self, sequence_id, position, context, may_skip=False):
        index, offset = divmod(position, BLOCK)
        if index in self.tables[sequence_id] or not (may_skip and self.group.kind == "recurrent"):
            self.slots[self._block(sequence_id, index), offset] = context

    def read(self, sequence_id, start, tokens):
        """Check all that a span which begins at `start` may read of what came before it."""
        for position in range(max(0, start // BLOCK - self.group.reach) * BLOCK, start):
            index, offset = divmod(position, BLOCK)
            assert self.slots[self._block(sequence_id, index), offset] == tokens[: position + 1]

    def _block(self, sequence_id, index):
        block = self.tables[sequence_id][index]
        assert block in self.in_use, "a freed block"
        return block
