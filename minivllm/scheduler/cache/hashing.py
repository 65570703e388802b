"""Block hashes. Each stands for a full block's tokens and all the tokens before them."""

import hashlib
import struct

from minivllm.scheduler.sequence import Sequence

ROOT_MARK = bytes(4)  # begins a root, which stands for the hash of the block before the first
ADAPTER_MARK = b"LoRA"  # in its place, so that no snapshot computes such blocks from tokens alone
IMAGE_MARK = b"Imag"  # likewise: begins the parent of a block that has tokens of an image
NO_PARENT = bytes(16)  # the root without a salt


def hash_block(hash_input: bytes) -> bytes:
    return hashlib.blake2b(hash_input, digest_size=16).digest()


def root_hash(salt: str, adapter: str = "") -> bytes:
    text = (adapter + salt).encode(errors="surrogatepass")  # an adapter's digest has one length
    digest = hashlib.blake2b(text, digest_size=12).digest()
    return (ADAPTER_MARK if adapter else ROOT_MARK) + digest if text else NO_PARENT


def block_hashes(sequence: Sequence, block_size: int) -> list[bytes]:
    hashes = sequence.block_hashes
    while (len(hashes) + 1) * block_size <= len(sequence.tokens) and not sequence.request.whole:
        hashes.append(hash_block(block_hash_input(sequence, len(hashes), block_size)))
    return hashes


def block_hash_input(sequence: Sequence, index: int, block_size: int) -> bytes:
    """Pack the previous block's hash, or the root, and the tokens as int32. Files store this."""
    if index:
        parent = sequence.block_hashes[index - 1]
    else:
        parent = sequence.root or root_hash(sequence.request.cache_salt, sequence.request.adapter)
    start, end = index * block_size, (index + 1) * block_size
    for image in sequence.request.images:
        if image.start < end and start < image.end:
            place = struct.pack("<2i", image.start, image.end)
            parent = IMAGE_MARK + hash_block(parent + place + image.digest)[len(IMAGE_MARK) :]
    tokens = sequence.tokens[start:end]
    return struct.pack(f"<16s{block_size}i", parent, *tokens)


def split_hash_input(hash_input: bytes) -> tuple[bytes, tuple[int, ...]]:
    """Return the previous block's hash, and the tokens."""
    return hash_input[:16], struct.unpack_from(f"<{len(hash_input) // 4 - 4}i", hash_input, 16)
