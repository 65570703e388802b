"""Run the vision tower beside the steps, and keep its results until the scheduler drops them."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from minivllm.errors import ModelError
from minivllm.loader.digests import check_unchanged
from minivllm.loader.formats.safetensors import SafetensorsSource
from minivllm.models.vision import TOWERS
from minivllm.models.vision.transformer import Rows, Tower, TowerWeights
from minivllm.settings import EngineSettings
from minivllm.utils.logs import log
from minivllm.wire import messages as m

Embeddings = dict[bytes, NDArray[np.float32]]  # by an image's digest: [tokens, hidden size]


class ImageEncoder:
    """It starts no thread and reads no weight before its first image."""

    def __init__(self, manifest: m.Manifest, settings: EngineSettings, place: torch.device) -> None:
        self.embeddings: Embeddings = {}
        self.progress = 0  # for the heartbeat
        self.threads = 1
        self._manifest = manifest
        self._settings = settings
        self._place = place
        self._tower: Tower | None = None
        self._main = ThreadPoolExecutor(1, initializer=_use_one_thread)

    def encode(self, image: m.EncodeImage) -> str:
        """Wait until the image is in `embeddings`, or return why not. Any thread may call it."""
        try:
            self.embeddings[image.digest] = self._main.submit(self._encode, image.pixels).result()
        except ModelError as error:
            cause = str(error)
        except (MemoryError, RuntimeError) as error:  # torch's allocators raise the latter
            cause = str(error).partition("\n")[0] or "out of memory"
        else:
            return ""
        log.warning("cannot encode an image", cause=cause)
        return cause

    def drop(self, digests: list[bytes]) -> None:
        for digest in digests:
            del self.embeddings[digest]

    def _encode(self, pixels: m.Pixels) -> NDArray[np.float32]:
        self._tower = self._tower or self._load()
        rgb = torch.frombuffer(bytearray(pixels.rgb), dtype=torch.uint8)
        with ThreadPoolExecutor(self.threads, initializer=_use_one_thread) as pool:

            def each(work: Callable[[Rows], Rows], runs: list[Rows]) -> Iterator[Rows]:
                for rows in pool.map(work, runs):
                    self.progress += 1
                    yield rows

            return self._tower(rgb.view(pixels.height, pixels.width, 3), each).cpu().numpy()

    def _load(self) -> Tower:
        config = self._manifest.vision
        assert config
        check_unchanged(self._manifest, self._settings.state_dir)
        source = SafetensorsSource(self._manifest.weight_files, "auto")
        dtype = torch.bfloat16 if self._wants_bf16(source) else torch.float32
        tower = TOWERS[config.family](TowerWeights(source, config, self._place, dtype))
        log.info("vision tower loaded", dtype=str(dtype).removeprefix("torch."))
        return tower

    def _wants_bf16(self, source: SafetensorsSource) -> bool:
        """Only a bf16 checkpoint, whose weights so stay as they are, and only where it is fast."""
        settings = self._settings
        if "fp32" in (settings.precision, settings.dtype) or settings.arithmetic == "float32":
            return False
        if self._place.type == "cuda":
            native = torch.cuda.get_device_capability(self._place) >= (8, 0)
        else:
            native = torch.cpu._is_avx512_bf16_supported()
        return native and source.precision_of("norm.weight") == "bf16"


def _use_one_thread() -> None:
    """Keep torch's work on the calling thread. Other threads that have used torch are unchanged."""
    torch.get_num_threads()  # a thread's first call would undo the next line
    torch.set_num_threads(1)
