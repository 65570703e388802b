"""Compute a snapshot's blocks again from their tokens, as prompts that no client asked for."""

from collections.abc import Iterator

from minivllm.control.deployment import Cluster
from minivllm.control.replica import Replica, Waiting
from minivllm.scheduler.cache.hashing import ROOT_MARK, hash_block, split_hash_input
from minivllm.wire import messages as m

Chain = list[bytes]  # the hash inputs of a prompt's blocks, from its first


def choose_chains(hash_inputs: list[bytes], room: int, max_blocks: int) -> list[Chain]:
    """Return the prompts that cover the first of these blocks, `room` of them at most.

    A block needs all those before it: they come with it, and it is left out if one is missing.
    """
    by_hash = {hash_block(each): each for each in hash_inputs}
    outside = {split_hash_input(each)[0] for each in hash_inputs} - by_hash.keys()
    roots = {each for each in outside if each.startswith(ROOT_MARK)}  # one for each salt
    depths = dict.fromkeys(roots, 0)  # and of the chosen blocks, by hash
    for block_hash in by_hash:
        lacking = []
        while block_hash not in depths and block_hash in by_hash:
            lacking.append(block_hash)
            block_hash = split_hash_input(by_hash[block_hash])[0]
        if (depth := depths.get(block_hash)) is not None:
            fitting = lacking[::-1][: min(room + len(roots) - len(depths), max_blocks - depth)]
            depths |= {each: depth + 1 + index for index, each in enumerate(fitting)}
    chosen = [each for each in depths if each not in roots]
    parents = {split_hash_input(by_hash[each])[0] for each in chosen}
    return [list(_ancestry(each, by_hash))[::-1] for each in chosen if each not in parents]


def recompute(
    cluster: Cluster, replica: Replica, chains: list[Chain], saved: set[bytes]
) -> Waiting[int]:
    """Prefill the chains of a snapshot with the `saved` keys. Return how many tokens that took.

    One runs at a time, so that they take a single place in the batch. The first goes last, which
    makes it the last to be evicted.
    """
    tracker = replica.scheduler.internal
    before = tracker.prompt_tokens - tracker.cached_tokens
    blocks = replica.saved_blocks
    groups = range(len(replica.prefix_cache.pools))
    for chain in reversed(chains):
        every = [m.make_block_key(each, group) for each in chain for group in groups]
        keys = [key for key in every if key in saved]
        if len(cached := blocks.find(keys)) == len(keys):
            blocks.add_ref(cached)  # which counts as a use
            blocks.release(cached)
        else:
            sparsest = (m.make_block_key(each, groups[-1]) for each in chain)
            checkpoints = {boundary for boundary, key in enumerate(sparsest, 1) if key in saved}
            yield from _prefill(replica, chain, checkpoints, cluster.now)
    return tracker.prompt_tokens - tracker.cached_tokens - before


def _ancestry(block_hash: bytes, by_hash: dict[bytes, bytes]) -> Iterator[bytes]:
    while block_hash in by_hash:
        yield by_hash[block_hash]
        block_hash = split_hash_input(by_hash[block_hash])[0]


def _prefill(replica: Replica, chain: Chain, checkpoints: set[int], now: float) -> Waiting[None]:
    tokens = [token for each in chain for token in split_hash_input(each)[1]]
    scheduler = replica.scheduler
    tracker = scheduler.internal
    shared = m.SequenceRequest("", 0, [], 0, m.Sampling(0, 0, 1, 0), [], [])
    name = f"snapshot-{replica.ready.worker}-{next(tracker.serials)}"
    request = m.TokenizedRequest(name, shared, [(tokens, 0, None)], n=1, priority=m.LOW)
    [sequence] = tracker.add(request, now).values()
    sequence.internal = True
    sequence.root = split_hash_input(chain[0])[0]
    sequence.checkpoints = checkpoints
    scheduler.waiting.add(sequence)
    try:
        while not sequence.finished:
            yield
    finally:
        if not sequence.finished:
            scheduler.remove(sequence)
            tracker.finish(sequence)
        outputs = tracker.take_outputs()
    if outputs and outputs.failed:
        raise outputs.failed[0].error()
