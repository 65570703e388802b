"""Work stealing: each thread publishes its item in a slot, so another can finish it if it stalls.

A slot's *mark* names the item and how many of its parts are done, and is 0 while the item cannot be
stolen. Whoever turns a mark into 0 has the right to write the next part. A matmul computes each
part in its own scratch memory first, so a thread that wakes to find its mark gone spoils nothing.
"""

from minivllm.kernels.cpu.simd.machine import (
    Pointer,
    atomic_read,
    atomic_write,
    compare_and_swap,
    kernel,
)

# A slot's words. AFTER items must be done first; OP indexes the table; ITEM counts within that op.
MARK, AFTER, OP, ITEM, ROWS, THREADS = range(6)
WORDS = 16  # for each thread
STOLEN = 8  # a thread keeps a stolen item at this offset, where no other looks
PARTS = 1 << 24


@kernel
def publish(slot: Pointer, after: int, op: int, item: int, rows: int, threads: int) -> int:
    slot[AFTER] = after
    slot[OP], slot[ITEM] = op, item
    slot[ROWS] = rows
    slot[THREADS] = threads
    mark = ((after + item) % (1 << 38) + 1) * PARTS
    atomic_write(slot, mark)
    return mark


@kernel
def copy(slot: Pointer, out: Pointer) -> bool:
    """Copy a slot, and return whether it has an item. The copy is sound if `acquire` succeeds."""
    out[MARK] = atomic_read(slot)
    for word in range(AFTER, THREADS + 1):
        out[word] = slot[word]
    return out[MARK] != 0


@kernel
def acquire(slot: Pointer, mark: int) -> bool:
    return compare_and_swap(slot, mark, 0)
