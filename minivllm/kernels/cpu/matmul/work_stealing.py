"""A thread's hold on its item, by which another can take the item over if it stands still.

A hold's *mark* names the item and how many of its parts are done. It is 0 while the item cannot be
taken. Whoever turns a mark into 0 has the right to write the next part. A product computes each
part in its own scratch memory first, so a thread that wakes to find its mark gone spoils nothing.
"""

from minivllm.kernels.cpu.simd.machine import (
    Pointer,
    atomic_read,
    atomic_write,
    compare_and_swap,
    kernel,
)

# AFTER items must be done first. OP is an index into the table, and ITEM counts within that.
MARK, AFTER, OP, ITEM, ROWS, THREADS = range(6)
SPARE, WORDS = 8, 16  # a thread keeps an item that it took over where no other looks
PARTS = 1 << 24


@kernel
def show(hold: Pointer, after: int, op: int, item: int, rows: int, threads: int) -> int:
    hold[AFTER], hold[OP], hold[ITEM], hold[ROWS], hold[THREADS] = after, op, item, rows, threads
    mark = ((after + item) % (1 << 38) + 1) * PARTS
    atomic_write(hold, mark)
    return mark


@kernel
def copy(hold: Pointer, out: Pointer) -> bool:
    """False if it has nothing to take. The copy is sound if its mark can still be seized."""
    out[MARK] = atomic_read(hold)
    for word in range(AFTER, THREADS + 1):
        out[word] = hold[word]
    return out[MARK] != 0


@kernel
def seize(hold: Pointer, mark: int) -> bool:
    return compare_and_swap(hold, mark, 0)
