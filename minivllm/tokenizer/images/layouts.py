"""How each family resizes an image and writes it in a prompt, as transformers does."""

import math
from collections.abc import Callable
from typing import NamedTuple

from minivllm.wire.messages import Detail, VisionConfig

Size = tuple[int, int]  # width and height

MAX_EDGE = 4096  # SmolVLM's processor scales no image beyond this
QWEN_TOKENS = {"low": 256, "auto": 2048}  # the model's own limit is as a rule 16,384


class Layout(NamedTuple):
    """The image is resized to each of `steps` in turn.

    The tower's inputs are the tiles of a `grid`, if there is one, and then the last step's result.
    """

    steps: list[Size]
    texts: list[str]  # in the prompt: before each input's tokens, and after the last
    grid: Size = (0, 0)  # columns and rows, of the result of the step before the last

    @property
    def tile(self) -> Size:
        return self.steps[-1]

    @property
    def inputs(self) -> int:
        return len(self.texts) - 1


class Family(NamedTuple):
    lay_out: Callable[[VisionConfig, Size, Detail], Layout]
    placeholder: str  # what its template writes for an image, and a layout's texts replace


def _smolvlm(config: VisionConfig, size: Size, detail: Detail) -> Layout:
    fence, tile = "<fake_token_around_image>", config.tile_size
    edge = min(config.longest_edge, MAX_EDGE)
    scaled = _with_long_side(size, edge, lambda short: max(1, short + short % 2))
    whole = [f"{fence}<global-img>", fence]
    if not config.split or detail == "low" or edge <= tile:
        return Layout([scaled, (tile, tile)], whole)

    def filled(side: int) -> int:
        return max(1, math.ceil(side / tile)) * tile

    tiled = _with_long_side(scaled, filled(max(scaled)), filled)
    columns, rows = tiled[0] // tile, tiled[1] // tile
    texts = [
        "\n" * (row > 0 and column == 0) + f"{fence}<row_{row + 1}_col_{column + 1}>"
        for row in range(rows)
        for column in range(columns)
    ]
    return Layout(
        [scaled, tiled, (tile, tile)], [*texts, f"\n\n{whole[0]}", fence], (columns, rows)
    )


def _with_long_side(size: Size, long: int, rounded: Callable[[int], int]) -> Size:
    ratio = size[0] / size[1]
    return (long, rounded(int(long / ratio))) if ratio >= 1 else (rounded(int(long * ratio)), long)


def _gemma3(config: VisionConfig, size: Size, detail: Detail) -> Layout:
    texts = ["\n\n<start_of_image>", "<end_of_image>\n\n"]
    return Layout([(config.tile_size, config.tile_size)], texts)


def _qwen(config: VisionConfig, size: Size, detail: Detail) -> Layout:
    """Keep the size, to the nearest whole token, if the area is within the model's range."""
    unit, area = config.token_size, size[0] * size[1]
    most = min(config.max_pixels, QWEN_TOKENS.get(detail, math.inf) * unit**2)
    columns, rows = (round(side / unit) for side in size)
    if columns * rows * unit**2 > most:
        columns, rows = (math.floor(side / math.sqrt(area / most) / unit) for side in size)
    elif columns * rows * unit**2 < config.min_pixels:
        scale = math.sqrt(config.min_pixels / area)
        columns, rows = (math.ceil(side * scale / unit) for side in size)
    resized = max(1, columns) * unit, max(1, rows) * unit
    return Layout([resized], ["<|vision_start|>", "<|vision_end|>"])


# By `VisionConfig.family`.
FAMILIES = {
    "smolvlm": Family(_smolvlm, "<image>"),
    "gemma3": Family(_gemma3, "<start_of_image>"),
    "qwen": Family(_qwen, "<|vision_start|><|image_pad|><|vision_end|>"),
}
