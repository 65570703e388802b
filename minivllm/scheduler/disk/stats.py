"""The disk tier's figures for one model, which outlive its workers."""

from dataclasses import dataclass


@dataclass
class DiskStats:
    hit_tokens: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    failed_reads: int = 0  # blocks whose files were damaged or gone
    used_bytes: int = 0  # of the folder, as a worker last saw it
