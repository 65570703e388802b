"""Images: as a request brings them, as they stand in a prompt, and on their way to a worker."""

from typing import Literal

from msgspec import Struct

from minivllm.wire.messages.base import Message

IMAGE_FIELDS = ("base64", "rgb")  # those that hold an image's bytes, which the tap does not print

Detail = Literal["auto", "low", "high"]


class VisionConfig(Struct, kw_only=True):
    """How a model sees images: its preprocessor's settings, then its tower's sizes."""

    family: Literal["smolvlm", "gemma3", "qwen"]
    token_id: int  # stands in a prompt for each of an image's vectors
    resample: int  # Pillow's filter
    mean: list[float]  # with `std`, for each colour, on a scale up to 255
    std: list[float]
    tile_size: int = 0  # pixels on each side of the tower's input, if that is fixed
    longest_edge: int = 0  # SmolVLM scales an image to this, and if `split` cuts it into tiles
    split: bool = False
    min_pixels: int = 0  # Qwen scales an image into this range
    max_pixels: int = 0
    patch_size: int
    merge_size: int  # patches on each side of what one token stands for
    num_positions: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    output_size: int
    eps: float = 1e-6
    rope_theta: float = 0
    temporal_patch_size: int = 1

    @property
    def token_size(self) -> int:
        """Return the pixels on each side of what one token stands for."""
        return self.patch_size * self.merge_size

    @property
    def whole_tokens(self) -> int:
        """Count an image's tokens if they see each other, and so must share a step; else 0."""
        return (self.tile_size // self.token_size) ** 2 if self.family == "gemma3" else 0


class ImageInput(Struct):
    """An image of a chat, not yet decoded."""

    mark: str  # stands for it in the chat's turns; it is random, so that no text can spell it
    url: str = ""
    base64: bytes = b""  # the file, if there is no `url`
    detail: Detail = "auto"


class Image(Struct):
    """One input of the vision tower (an image or a tile of one), and the tokens that it fills."""

    digest: bytes  # of its pixels and the request's cache salt
    start: int
    end: int
    whole: bool = False  # its tokens see each other, so no chunk may end among them
    columns: int = 0  # of its grid of tokens, if their rope positions follow that grid


class Pixels(Struct):
    width: int
    height: int
    rgb: bytes  # row by row


class EncodeImage(Message, tag="EncodeImage"):
    """Run the vision tower, keep the result until `DropImages`, and answer with `ImageEncoded`."""

    digest: bytes
    pixels: Pixels


class ImageEncoded(Message, tag="ImageEncoded"):
    worker: str
    digest: bytes
    error: str = ""


class DropImages(Message, tag="DropImages"):
    digests: list[bytes]
