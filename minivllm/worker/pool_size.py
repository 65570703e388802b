"""How large the KV pool is, and so how long a sequence may be."""

from dataclasses import dataclass

from minivllm.errors import SettingsError
from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.settings import EngineSettings
from minivllm.utils.logs import log


@dataclass(frozen=True)
class PoolSize:
    blocks: int
    prefix_blocks: int
    max_model_len: int


def requested_length(settings: EngineSettings, context_length: int) -> int:
    length = settings.max_model_len or context_length
    if length > context_length:
        message = f"max_model_len is {length}, but the model's context is {context_length}"
        raise SettingsError(message)
    return length


def size_pool(
    settings: EngineSettings,
    sequences: int,
    length: int,
    block_bytes: int,
    free_bytes: int,
    default_prefix_mb: int | None,
    neighbours: int = 1,
    promised: bool = False,
) -> PoolSize:
    """Size one of `neighbours` pools that share the memory. A `promised` length is not lowered."""
    if settings.kv_cache_tokens is None:
        per_sequence = -(-length // BLOCK_SIZE)
        least = min(per_sequence, free_bytes // block_bytes) if promised else 0
        share = int(settings.kv_cache_fraction * free_bytes / neighbours) // block_bytes
        blocks = min(sequences * per_sequence, max(share, least))
    else:
        blocks = _blocks_for(settings.kv_cache_tokens, block_bytes, free_bytes)
    tokens = blocks * BLOCK_SIZE
    if tokens < length:
        if settings.max_model_len or promised or not blocks:
            raise SettingsError(
                f"the KV pool holds {tokens} tokens, fewer than max_model_len ({length}); "
                "lower that, or raise kv_cache_tokens or kv_cache_fraction"
            )
        log.warning("max_model_len lowered to fit the KV pool", was=length, now=tokens)
    megabytes = default_prefix_mb if settings.prefix_cache_mb is None else settings.prefix_cache_mb
    prefix_blocks = blocks if megabytes is None else min(blocks, (megabytes << 20) // block_bytes)
    return PoolSize(blocks, prefix_blocks, min(length, tokens))


def _blocks_for(tokens: int, block_bytes: int, free_bytes: int) -> int:
    blocks = -(-tokens // BLOCK_SIZE)
    if blocks * block_bytes > free_bytes:
        raise SettingsError(
            f"kv_cache_tokens = {tokens} needs {blocks * block_bytes >> 20} MB, "
            f"but {free_bytes >> 20} MB are available"
        )
    return blocks
