"""An image's file: its size from the header, and later its pixels as a viewer would show them."""

import contextlib
import io
from collections.abc import Iterator

from PIL import ExifTags, Image, UnidentifiedImageError

from minivllm.errors import RequestError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 64 << 20  # of one image
MAX_SIDE = 16384
_T = Image.Transpose
# By EXIF's orientation. From 5 on, width and height change places.
_TURNS = {2: _T.FLIP_LEFT_RIGHT, 3: _T.ROTATE_180, 4: _T.FLIP_TOP_BOTTOM, 5: _T.TRANSPOSE}
_TURNS |= {6: _T.ROTATE_270, 7: _T.TRANSVERSE, 8: _T.ROTATE_90}


class ImageFile:
    def __init__(self, data: bytes, number: int) -> None:
        """Read only the header. `number` counts a request's images from 1, for errors."""
        self.data = data
        self._number = number
        with self._open() as image:
            width, height = image.size
            self._orientation = _orientation(image)
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            raise self._too_large(f"{width}x{height} pixels")
        self.size = (height, width) if self._orientation >= 5 else (width, height)

    def decode(self) -> Image.Image:
        """Return the first frame: upright, in RGB, and on white where it is transparent."""
        with self._open() as image:
            image.load()
            flat = _flattened(image)
        return flat.transpose(_TURNS[self._orientation]) if self._orientation else flat

    @contextlib.contextmanager
    def _open(self) -> Iterator[Image.Image]:
        try:
            yield Image.open(io.BytesIO(self.data), formats=FORMATS)
        except UnidentifiedImageError:
            cause = "is not a JPEG, PNG, WebP, GIF or BMP file, or its header is damaged"
            raise invalid_image(self._number, cause) from None
        except Image.DecompressionBombError:
            raise self._too_large("too many pixels") from None
        except Exception as error:  # Pillow's decoders raise many kinds
            cause = f"is cut short or damaged: {str(error)[:200] or type(error).__name__}"
            raise invalid_image(self._number, cause) from None

    def _too_large(self, what: str) -> RequestError:
        cause = f"has {what}; the limits are {MAX_PIXELS} in all and {MAX_SIDE} on a side"
        return invalid_image(self._number, cause, "image_too_large")


def invalid_image(number: int, cause: str, code: str = "invalid_image") -> RequestError:
    return RequestError(f"messages: image {number} {cause}", code, "messages")


def _orientation(image: Image.Image) -> int:
    """Return 0 for an upright image, and for EXIF that cannot be read."""
    with contextlib.suppress(Exception):
        # A PNG's own method would decode the whole file, to look behind the pixels.
        stated = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return int(stated) if stated in _TURNS else 0
    return 0


def _flattened(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        return image.point(lambda value: value / 257 + 0.5).convert("L").convert("RGB")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
