"""Images as files: what is read, what is refused, and what is fetched."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from transformers import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from minivllm.errors import RequestError
from minivllm.tokenizer.images import fetching
from minivllm.tokenizer.images.decoding import ImageFile
from minivllm.tokenizer.images.layouts import FAMILIES
from minivllm.wire.messages import VisionConfig
from tests.support.vision import claiming, picture, saved

PHOTO = picture(60, 40)
PNG = saved(PHOTO)


def distance(data, expected):
    file = ImageFile(data, 1)
    decoded = file.decode()
    assert decoded.mode == "RGB" and file.size == decoded.size == expected.size
    return np.abs(np.asarray(decoded, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_an_image_is_turned_as_its_exif_says(kind, orientation):
    (tagged := PHOTO.copy()).getexif()[ExifTags.Base.Orientation] = orientation
    data = saved(PHOTO, kind, exif=tagged.getexif(), quality=95)
    assert distance(data, ImageOps.exif_transpose(tagged)) < 8


def test_odd_files_look_as_in_a_viewer():
    grey, palette, white = PHOTO.convert("L"), PHOTO.quantize(), Image.new("L", PHOTO.size, 255)
    clear = Image.merge("RGBA", [*PHOTO.split(), Image.new("L", PHOTO.size)])
    frames = {"save_all": True, "append_images": [picture(60, 40, seed=1)]}
    cases = {
        "transparent": (saved(clear), white),
        "transparent grey": (saved(clear.convert("LA")), white),
        "palette": (saved(palette), palette),
        "transparent palette": (saved(Image.new("P", PHOTO.size), "GIF", transparency=0), white),
        "CMYK": (saved(PHOTO.convert("CMYK"), "JPEG", quality=95), PHOTO),
        "16 bits": (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        "1 bit": (saved(grey.convert("1"), "BMP"), grey.convert("1")),
        "damaged EXIF": (saved(PHOTO, "JPEG", exif=b"Exif\0\0junk", quality=95), PHOTO),
        **{kind: (saved(PHOTO, kind, **frames), PHOTO) for kind in ("GIF", "PNG", "WEBP", "MPO")},
    }
    assert [name for name, case in cases.items() if distance(*case) > 10] == []


@pytest.mark.parametrize("size", [(9000, 8000), (10_000, 10_000), (10**6, 10**6), (20_000, 1)])
def test_too_many_pixels_are_refused_from_the_header(size, recwarn):
    with pytest.raises(RequestError, match=r"image 3 has .* pixels; the limits are 67108864"):
        ImageFile(claiming(*size), 3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_cut_file_is_refused(kind):
    data = saved(PHOTO, kind)
    for length in (0, 3, 20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(RequestError, match=r"image 1 is (cut short|not a JPEG, PNG)"):
            ImageFile(data[:length], 1).decode()


def test_sizes_are_those_of_transformers():
    rest = dict.fromkeys(VisionConfig.__struct_fields__, 0) | {"patch_size": 16, "merge_size": 2}
    tiles = {"tile_size": 512, "longest_edge": 2048, "split": True}
    config = VisionConfig(**rest | tiles | {"min_pixels": 1 << 16, "max_pixels": 1 << 24})
    smolvlm = Idefics3ImageProcessorPil(
        size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}
    )
    for width, height in np.random.default_rng(0).integers(40, 6000, (500, 2)).tolist():
        grid = FAMILIES["smolvlm"].lay_out(config, (width, height), "auto").grid
        assert grid[::-1] == smolvlm.get_number_of_image_patches(height, width, {})[1:]
        for detail, tokens in (("low", 256), ("auto", 2048), ("high", 16384)):
            size = FAMILIES["qwen"].lay_out(config, (width, height), detail).tile
            assert size[::-1] == smart_resize(height, width, 32, 1 << 16, tokens * 32 * 32)


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        port = self.server.server_port
        moves = {"/moved": "/png", "/loop": "/loop", "/away": f"http://localhost:{port}/png"}
        self.send_response(302 if self.path in moves else 404 if self.path == "/none" else 200)
        if self.path in moves:
            self.send_header("Location", moves[self.path])
        if self.path == "/huge":
            self.send_header("Content-Length", str(1 << 40))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(PNG)
            while self.path == "/endless":
                self.wfile.write(bytes(1 << 20))
            while self.path == "/slow" and not self.server.closing.wait(0.02):
                self.wfile.write(b".")

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.asked, server.closing = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_only_allowed_hosts_are_asked(host):
    urls = [f"{host.url}/moved", f"{host.url}/png"]
    disguised = f"http://localhost@127.0.0.1:{host.server_port}/png"
    for url, allowed in ((urls[0], []), (urls[0], ["localhost"]), (disguised, ["localhost"])):
        with pytest.raises(RequestError, match=r"127\.0\.0\.1 is not in .* allowed_media_domains"):
            fetching.fetch_all([url], allowed)
    with pytest.raises(RequestError, match=r"localhost is not in .* allowed_media_domains"):
        fetching.fetch_all([f"{host.url}/away"], ["127.0.0.1"])
    assert host.asked == ["/away"]
    for allowed in ("127.0.0.1", "*"):
        assert fetching.fetch_all(urls, [allowed]) == dict.fromkeys(urls, PNG)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/none", "127.0.0.1 answered 404"),
        ("/loop", "more than 5 redirects"),
        ("/huge", "over 33554432 bytes"),
        ("/endless", "over 33554432 bytes"),
        ("/slow", "did not arrive within 0.2 s"),
    ],
)
def test_a_fetch_is_bounded(host, monkeypatch, path, cause):
    if path == "/slow":
        monkeypatch.setattr(fetching, "MAX_SECONDS", 0.2)
    with pytest.raises(RequestError, match=cause):
        fetching.fetch_all([host.url + path], ["127.0.0.1"])
