"""Hold a sequence back until its worker has encoded its images, so that no step waits for that.

The gate also decides which encoded images the worker keeps, and so sends no pixels twice.
"""

from dataclasses import dataclass, field

from minivllm.scheduler.cache.interface import CacheManager
from minivllm.scheduler.sequence import Sequence
from minivllm.wire.loop import Send
from minivllm.wire.messages import DropImages, EncodeImage, ImageEncoded

IDLE_TOKENS = 16384  # of images that no sequence uses; 160 MiB for a hidden size of 2,560
AT_ONCE = 2  # so the tower always has its next input, and little is wasted on a client that leaves


@dataclass
class _Entry:
    tokens: int
    users: set[Sequence] = field(default_factory=set)


class ImageGate:
    def __init__(self, send: Send, cache: CacheManager) -> None:
        self.encoding: set[bytes] = set()  # digests
        self._send = send
        self._cache = cache
        self._entries: dict[bytes, _Entry] = {}  # by digest, the least recently used first

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether the worker has each image that the prefix cache does not cover.

        Ask right before the admission, since cached blocks may be evicted meanwhile.
        """
        cache = self._cache
        cached = 0 if cache.prefix_producer(sequence) else cache.reusable_tokens(sequence)
        pairs = zip(sequence.request.images, sequence.pixels, strict=True)
        needed = {image.digest: (image, pixels) for image, pixels in pairs if image.end > cached}
        for digest, (image, pixels) in needed.items():
            if digest not in self._entries and len(self.encoding) < AT_ONCE:
                self._entries[digest] = _Entry(image.end - image.start)
                self.encoding.add(digest)
                self._send(EncodeImage(digest, pixels))
            if entry := self._entries.get(digest):
                entry.users.add(sequence)
        return needed.keys() <= self._entries.keys() and self.encoding.isdisjoint(needed)

    def on_encoded(self, answer: ImageEncoded) -> set[str]:
        """Return the ids of the requests that have to fail."""
        self.encoding.remove(answer.digest)
        if answer.error:
            return {user.request_id for user in self._entries.pop(answer.digest).users}
        self._trim()
        return set()

    def release(self, sequence: Sequence) -> None:
        for image in sequence.request.images:
            if entry := self._entries.pop(image.digest, None):
                entry.users.discard(sequence)
                self._entries[image.digest] = entry
        self._trim()

    def waiting(self) -> set[Sequence]:
        """Return the sequences for which the worker is encoding an image."""
        return {user for digest in self.encoding for user in self._entries[digest].users}

    def _trim(self) -> None:
        idle = [d for d, e in self._entries.items() if not e.users and d not in self.encoding]
        excess = sum(self._entries[digest].tokens for digest in idle) - IDLE_TOKENS
        dropped = []
        for digest in idle:
            if excess > 0:
                excess -= self._entries.pop(digest).tokens
                dropped.append(digest)
        if dropped:
            self._send(DropImages(dropped))
