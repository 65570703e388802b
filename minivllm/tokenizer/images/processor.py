"""Place a chat's images among its tokens, by their headers. Pixels are decoded only if it fits."""

import binascii
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from minivllm.api.checks import invalid
from minivllm.errors import RequestError
from minivllm.tokenizer.images.decoding import ImageFile, invalid_image
from minivllm.tokenizer.images.fetching import fetch_all
from minivllm.tokenizer.images.layouts import FAMILIES, Layout
from minivllm.tokenizer.images.tiles import TileMaker
from minivllm.wire import messages as m

MAX_REQUEST_PIXELS = 256 << 20  # of a request's files
MAX_RESIZED_PIXELS = 64 << 20  # of the tower's inputs for one request
URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Picture(NamedTuple):
    mark: str
    file: ImageFile
    layout: Layout


class Placed(NamedTuple):
    picture: Picture
    spans: list[range]  # of tokens, for each of the tower's inputs


class ImageProcessor:
    """Several threads may use it at once."""

    def __init__(self, model: m.Manifest, tokenizer: Tokenizer, hosts: Collection[str]) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._hosts = hosts
        if config := model.vision:  # else `open` gives no picture, and nothing needs these
            self._config = config
            self._family = FAMILIES[config.family]
            self._token = tokenizer.get_added_tokens_decoder()[config.token_id].content
            self._tiles = TileMaker(config)

    def open(self, images: list[m.ImageInput]) -> list[Picture]:
        if images and not self._model.vision:
            raise _cannot_see(self._model)
        fetched = fetch_all([each.url for each in images if each.url], self._hosts)
        pictures = []
        for number, image in enumerate(images, 1):
            data = fetched[image.url] if image.url else _from_base64(image.base64, number)
            file = ImageFile(data, number)
            layout = self._family.lay_out(self._config, file.size, image.detail)
            pictures.append(Picture(image.mark, file, layout))
        return pictures

    def tokenize(
        self, text: str, special: bool, pictures: Sequence[Picture]
    ) -> tuple[list[int], list[Placed]]:
        """`text` has the family's placeholder, and then a mark, for each image that it shows.

        Images are found by their places in the text, so a user's `<image>` is never taken for one.
        """
        shown = sorted((p for p in pictures if p.mark in text), key=lambda p: text.find(p.mark))
        text, offsets = self._written_out(text, shown)
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=special)
        ids: list[int] = encoding.ids
        places = map(encoding.char_to_token, offsets)
        tokens: list[int] = []
        placed = [Placed(picture, []) for picture in shown]
        done = 0
        for picture, spans in placed:
            count = math.prod(side // self._config.token_size for side in picture.layout.tile)
            for _ in range(picture.layout.inputs):
                place = next(places)
                assert place is not None
                tokens += ids[done:place]
                spans.append(range(len(tokens), len(tokens) + count))
                tokens += [self._config.token_id] * count
                done = place + 1
        return tokens + ids[done:], placed

    def prepare(self, placed: Sequence[Placed], salt: str) -> tuple[list[m.Image], list[m.Pixels]]:
        """Decode and resize. Images with different `salt`s share nothing in any cache."""
        pictures = [each.picture for each in placed]
        _check_total(sum(math.prod(p.file.size) for p in pictures), MAX_REQUEST_PIXELS, "")
        resized = sum(p.layout.inputs * math.prod(p.layout.tile) for p in pictures)
        _check_total(resized, MAX_RESIZED_PIXELS, " once resized for the model")
        images, pixels = [], []
        for (_, file, layout), spans in placed:
            config = self._config
            whole = bool(config.whole_tokens)
            columns = layout.tile[0] // config.token_size if config.family == "qwen" else 0
            for tile, span in zip(self._tiles.tiles(file, layout, salt), spans, strict=True):
                images.append(m.Image(tile.digest, span.start, span.stop, whole, columns))
                pixels.append(tile.pixels)
        return images, pixels

    def _written_out(self, text: str, pictures: list[Picture]) -> tuple[str, list[int]]:
        """Return the text with an image token for each of the tower's inputs, and their offsets."""
        written = ""
        offsets = []
        for picture in pictures:
            before, _, text = text.partition(picture.mark)
            before, found, between = before.rpartition(self._family.placeholder)
            if not found or picture.mark in text:
                raise invalid("messages", "the model's chat template misplaces an image")
            written += before
            for part in picture.layout.texts[:-1]:
                offsets.append(len(written) + len(part))
                written += part + self._token
            written += picture.layout.texts[-1] + between
        return written + text, offsets


def _cannot_see(model: m.Manifest) -> RequestError:
    cause = "it has no vision tower that minivllm can run"
    if not model.weight_files[0].endswith(".safetensors"):
        cause = "a GGUF file holds no vision tower; if the model has one, serve its safetensors"
    return RequestError(f"this model cannot take images: {cause}", "unsupported_model", "messages")


def _from_base64(text: bytes, number: int) -> bytes:
    """Take line breaks, the URL-safe alphabet and missing padding too."""
    text = text.translate(URL_SAFE, delete=b" \t\r\n=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise invalid_image(number, "is not valid base64") from None


def _check_total(pixels: int, limit: int, when: str) -> None:
    if pixels > limit:
        message = f"messages: the images have {pixels} pixels in all{when}; the limit is {limit}"
        raise RequestError(message, "image_too_large", "messages")
