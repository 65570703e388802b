"""Images: as a request brings them, and as they stand in a prompt."""

from msgspec import Struct


class VisionConfig(Struct):
    """How a model sees images."""


class ImageInput(Struct):
    """An image of a chat, not yet decoded."""


class Image(Struct):
    """An image that is ready for the vision tower, and the prompt's tokens that stand for it."""

    digest: bytes
    start: int
    end: int
    whole: bool = False  # its tokens see each other, so no chunk may end among them
