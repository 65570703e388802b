"""Where in a prompt a later one may branch off, so that the sliding groups keep a checkpoint."""

from minivllm.scheduler.cache.sliding_window import SlidingWindowManager

# Blocks back from a prompt's last token. A next turn often drops a few tokens, such as an empty
# reasoning section. The longer distances bound what is computed again after an edit near the end.
DISTANCES = (0, 0.5, 16, 128, 1024)
GRID_SHARE = 1 / 32  # of the prefix cache, for one prompt's evenly spaced checkpoints


def prompt_checkpoints(length: int, groups: list[SlidingWindowManager]) -> set[int]:
    last = (length - 1) / groups[0].pool.block_size
    near_end = {int(last - distance) for distance in DISTANCES if distance < last}
    return near_end.union(_grid(int(last), groups))


def _grid(blocks: int, groups: list[SlidingWindowManager]) -> range:
    """Space boundaries as closely as is cheap, by a power of two so that prompts agree on them."""

    def cost(stride: int) -> int:
        each = sum(min(stride, group.reach) * group.pool.block_bytes for group in groups)
        return blocks // stride * each

    stride = 1
    while cost(stride) > GRID_SHARE * groups[0].pool.prefix_cache.max_bytes:
        stride *= 2
    return range(stride, blocks + 1, stride)
