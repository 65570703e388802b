"""What a sequence's images add to its rows of a batch."""

import numpy as np
from numpy.typing import NDArray

from minivllm.kernels.batch import Batch
from minivllm.wire.messages import Image
from minivllm.worker.image_encoder import Embeddings


class SequenceImages:
    def __init__(self, images: list[Image], embeddings: Embeddings) -> None:
        self._images = images
        self._embeddings = embeddings
        self._rope = _rope_positions(images) if images[0].columns else None
        # What follows the last image has rope positions that are this much below its own.
        self._shift = 0
        if self._rope is not None:
            self._shift = int(self._rope[:, -1].max()) + 1 - images[-1].end

    def follow(self, batch: Batch) -> None:
        """Complete the batch's last span, which comes after all the images."""
        if self._shift:
            batch.shift_rope(self._shift)

    def add_to(self, batch: Batch, start: int, end: int) -> None:
        """Complete the batch's last span, which has these positions."""
        self.follow(batch)
        if start >= self._images[-1].end:
            return
        if self._rope is not None:
            batch.set_rope_positions(start, self._rope[:, start:end])
        for image in self._images:
            if rows := range(max(start, image.start), min(end, image.end)):
                own = slice(rows.start - image.start, rows.stop - image.start)
                batch.give_embeddings(rows.start, self._embeddings[image.digest][own])
                if image.whole:
                    batch.see_each_other(rows.start, len(rows))

    def can_cut(self, position: int) -> bool:
        return not any(each.whole and each.start < position < each.end for each in self._images)


def _rope_positions(images: list[Image]) -> NDArray[np.int32]:
    """Return time, row and column for each token, up to the last image's end.

    Text counts up on all three. An image stands at one time, and text goes on from its longer side.
    """
    parts = []
    done = position = 0
    for image in images:
        parts.append(np.tile(position + np.arange(image.start - done), (3, 1)))
        position += image.start - done
        rows = (image.end - image.start) // image.columns
        parts.append(position + np.indices((1, rows, image.columns)).reshape(3, -1))
        position += max(rows, image.columns)
        done = image.end
    return np.concatenate(parts, axis=1, dtype=np.int32)
