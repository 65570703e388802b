"""The messages between the scheduler and the executor, and to a worker besides steps."""

from typing import Literal

from msgspec import Struct, field

from minivllm.wire.messages.adapters import Adapter, LoadAdapter, UnloadAdapter
from minivllm.wire.messages.base import Message
from minivllm.wire.messages.images import Image, ImageEncoded
from minivllm.wire.messages.manifest import Manifest
from minivllm.wire.messages.parts import Grammar
from minivllm.wire.messages.ring import RequestFailed
from minivllm.wire.messages.steps import ModelRunnerOutput

BlockName = tuple[int, bytes]  # a cache group, and a block hash
DiskBlock = tuple[BlockName, bytes, int]  # with its key and its id


def make_block_key(hash_input: bytes, group: int) -> bytes:
    """Name a block in a snapshot: its hash input, and past group 0 one more byte for its group."""
    return hash_input + bytes([group]) if group else hash_input


def split_block_key(key: bytes) -> tuple[bytes, int]:
    return (key[:-1], key[-1]) if len(key) % 4 else (key, 0)  # a hash input is whole int32s


# To the scheduler


class Prepared(Message, tag="Prepared"):
    manifest: Manifest
    weight_bytes: int  # about, once loaded


class WorkerAddress(Message, tag="Door"):
    """Where a worker on Ray listens."""

    host: str
    key: str  # the worker's public key
    inbox: int  # ports
    outbox: int
    store: int = field(name="shelf")


class Spawned(Message, tag="Spawned"):
    child: str
    pid: int
    address: WorkerAddress | None = field(default=None, name="door")


class Capacity(Message, tag="Capacity"):
    """The most that a worker can run in one step."""

    sequences: int
    tokens: int
    samples: int = field(name="draws")  # rows whose logits it can compute


class DraftCost(Message, tag="Guessing"):
    """What speculation costs on a worker."""

    cheap_rows: int  # a step of this many takes little longer than one of a single row
    cost: float  # of proposing a draft token, as a share of a step, until it is measured
    selective: bool = False  # the proposer knows its chances, and so chooses the lengths itself


class SlidingGroup(Message, tag="SlidingGroup"):
    """A cache group whose layers read only a sequence's last blocks."""

    kind: Literal["window", "recurrent"]
    reach: int  # how many blocks before its own a row may read
    blocks: int
    block_bytes: int


class Computed(Struct):
    """Tokens whose keys and values a worker holds, from steps that a lost scheduler sent."""

    tokens: list[int]
    blocks: list[int]
    cache_salt: str
    adapter: str
    images: list[Image]


class WorkerReady(Message, tag="WorkerReady"):
    worker: str
    pid: int
    blocks: int  # of cache group 0, which has a block for every token
    block_size: int
    block_bytes: int
    prefix_blocks: int  # how many may stay cached with no user
    max_model_len: int
    capacity: Capacity
    steps_in_flight: int
    step_patience: float = 0  # seconds that a step may run without counting any progress
    private_bytes: int = 0  # of the host's memory, which another worker would need too
    spare_bytes: int | None = None  # as in a heartbeat
    draft_cost: DraftCost | None = field(default=None, name="guessing")
    numerics: str = ""  # what decides the bits of its results, besides the model
    pool_on_host: bool = False  # the KV pool is in the host's memory, and not on a GPU
    sliding: list[SlidingGroup] = []  # cache groups 1 and up
    prefix_bytes: int | None = None  # with those: for all groups, in place of `prefix_blocks`
    computed: list[Computed] = []  # after `Adopt`


class Compiled(Message, tag="Compiled"):
    worker: str
    request: str
    ticket: int
    failure: RequestFailed | None = field(name="refused")


class CallResult(Message, tag="Done"):
    """A worker's answer to a `WorkerCall`."""

    worker: str
    ticket: int
    failure: RequestFailed | None = field(default=None, name="refused")
    capacity: Capacity | None = None  # after `BatchLimits`
    block_keys: list[bytes] = field(default_factory=list, name="recipes")  # after `CheckSnapshot`
    must_recompute: bool = False  # that snapshot's bits are not this worker's
    adapter: Adapter | None = None  # after `LoadAdapter`, with its digest


class Heartbeat(Message, tag="Heartbeat"):
    worker: str
    progress: int
    gpu_memory: dict[str, int] | None = None
    spare_bytes: int | None = None  # of the host's memory, if the KV pool is there


class DiskFound(Message, tag="DiskFound"):
    worker: str
    ticket: int
    names: list[BlockName]


class DiskLoaded(Message, tag="DiskLoaded"):
    worker: str
    failed: list[BlockName]
    size: int  # bytes read
    seconds: float


class DiskStored(Message, tag="DiskStored"):
    worker: str
    missing: list[BlockName]  # of the chain, past the blocks that were sent; none after a failure
    size: int  # bytes written
    used_bytes: int  # of the whole folder


FromDisk = DiskFound | DiskLoaded | DiskStored
FromWorker = ModelRunnerOutput | Heartbeat | Compiled | ImageEncoded | CallResult | FromDisk


class Exited(Message, tag="Exited"):
    """A child of the executor has ended. `reason` is empty if it ended normally."""

    child: str
    reason: str
    with_executor: bool = False  # so through no fault of its own


# To the executor


class Prepare(Message, tag="Prepare"):
    child: str
    instance: int
    model: str
    revision: str | None
    alias: str = ""


class BatchLimits(Message, tag="BatchLimits"):
    """The limits of a step, where None stands for the device's default."""

    max_batch_size: int | None
    max_batch_tokens: int | None


class Spawn(Message, tag="Spawn"):
    child: str  # "worker-<id>.<incarnation>", which is also the worker's address
    worker_id: int
    manifest: Manifest
    workers: int  # that share the machine
    limits: BatchLimits
    max_model_len: int | None  # which it must offer; None leaves that to the settings
    # On Ray, these two are filled in on the way.
    callers: list[str] = []  # the public keys that may connect to it
    host: str = ""  # to listen on
    alias: str = ""  # whose settings apply


class Kill(Message, tag="Kill"):
    child: str


# To a worker


class Compile(Message, tag="Compile"):
    """Compile a request's grammar. Its sequences wait until the worker answers with `Compiled`."""

    request: str
    grammar: Grammar
    ticket: int


class Discard(Message, tag="Discard"):
    """Drop a request's grammar, which no later step needs."""

    request: str


class Share(Message, tag="Share"):
    """The number of workers that now share the machine's cores."""

    workers: int


class GiveBack(Message, tag="GiveBack"):
    """Return the memory of these unused blocks to the system."""

    blocks: list[int]
    group: int = 0


class DiskFind(Message, tag="DiskFind"):
    """Say which of a prompt's blocks the disk has, as far as it has those of group 0."""

    ticket: int
    names: list[BlockName]


class DiskLoad(Message, tag="DiskLoad"):
    blocks: list[DiskBlock]


class DiskStore(Message, tag="DiskStore"):
    """Count the chain's files as used now, the first one last, and write these of its blocks."""

    chain: list[BlockName]
    blocks: list[DiskBlock]
    spoiled: list[BlockName] = []  # files to remove before all that


ToDisk = DiskFind | DiskLoad | DiskStore


class SaveBlocks(Message, tag="SaveBlocks"):
    name: str
    blocks: list[tuple[bytes, int]]  # each block's key, and its id
    partial: str  # names the file until it is whole
    first: bool  # of the workers that add to the snapshot in turn
    last: bool
    earlier: int = 0  # how many blocks the workers before this one added


class CheckSnapshot(Message, tag="CheckSnapshot"):
    name: str


class LoadBlocks(Message, tag="LoadBlocks"):
    name: str
    blocks: list[tuple[bytes, int]]


Command = BatchLimits | SaveBlocks | CheckSnapshot | LoadBlocks | LoadAdapter | UnloadAdapter


class WorkerCall(Message, tag="Chore"):
    """Work besides the steps. The worker answers with `CallResult`."""

    ticket: int
    command: Command = field(name="order")


class HangUp(Message, tag="HangUp"):
    """Closes the socket to a receiver that is gone for good. This message never travels."""
