"""Images as requests give them. Nothing is decoded or fetched here, on the frontend's loop."""

import re
import secrets
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from minivllm.api.checks import Checked, Text
from minivllm.settings.values import ANY_CASE
from minivllm.wire.messages import ImageInput

MAX_IMAGES = 64  # of one request
MAX_URL = 8192  # characters, of one that is not a data URL
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};\s*base64,", re.IGNORECASE)


def _checked_url(url: str) -> str:
    if not _DATA_URL.match(url):
        if not url[:8].lower().startswith(("http://", "https://")):
            raise ValueError("an image's URL must begin like data:image/png;base64, or https://")
        if len(url) > MAX_URL:
            raise ValueError(f"an image's URL must have at most {MAX_URL} characters")
    return url


Url = Annotated[Text, AfterValidator(_checked_url)]
Detail = Annotated[Literal["auto", "low", "high", "original"], ANY_CASE]


def from_url(url: str, detail: str = "auto") -> ImageInput:
    image = from_base64(url) if _DATA_URL.match(url) else ImageInput(_new_mark(), url)
    image.detail = "auto" if detail == "auto" else "low" if detail == "low" else "high"
    return image


def from_base64(text: str) -> ImageInput:
    """Take a data URL too, since clients send one where plain base64 is asked for."""
    header = _DATA_URL.match(text)
    return ImageInput(_new_mark(), base64=text[header.end() if header else 0 :].encode())


def as_parts(content: str, images: Iterable[ImageInput]) -> str | list[dict[str, Any]]:
    """Turn a wire turn's content, with its marks, back into that of an OpenAI message."""
    parts: list[dict[str, Any]] = []
    for image in (each for each in images if each.mark in content):
        text, _, content = content.partition(image.mark)
        url = image.url or f"data:;base64,{image.base64.decode()}"
        parts += [{"type": "text", "text": text}] * bool(text)
        parts.append({"type": "image_url", "image_url": {"url": url, "detail": image.detail}})
    return parts + [{"type": "text", "text": content}] * bool(content) if parts else content


def _new_mark() -> str:
    return f"zqimage{secrets.token_hex(8)}z"


class ImageUrl(Checked):
    url: Url
    detail: Detail = "auto"


def _as_object(given: Any) -> Any:
    return {"url": given} if isinstance(given, str) else given


class ImagePart(Checked):
    type: Literal["image_url"]
    image_url: Annotated[
        ImageUrl, BeforeValidator(_as_object, json_schema_input_type=ImageUrl | str)
    ]

    def piece(self) -> ImageInput:
        return from_url(self.image_url.url, self.image_url.detail)
