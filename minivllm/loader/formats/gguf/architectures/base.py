"""What every GGUF architecture has. A subclass says how its files differ.

Neither torch nor transformers is imported, since that would add seconds to the first start.
"""

import functools
import re
from typing import Any, ClassVar, NamedTuple

import gguf

from minivllm.errors import ModelError
from minivllm.loader.formats.gguf.checkpoint import Checkpoint, Count
from minivllm.loader.formats.gguf.rope import RopeFields, read_rope
from minivllm.loader.formats.gguf.rows import Rows
from minivllm.wire.messages.pooling import HeadLayer

Fields = dict[str, Any]
IDS = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
PROJECTION = re.compile(r"blk\.(\d+)\.attn_([qkv])\.(\w+)")
# Patterns for the names of tensors, without a layer's prefix.
COMMON = r"(token_embd|output|(output|attn)_norm|attn_(q|k|v|qkv|output)|ffn_(up|down))\.weight"
GATED = r"ffn_(norm|gate)\.weight"
EXPERTS = r"ffn_(gate_inp|(gate|up|gate_up|down)_exps)\.weight"
QKV_BIASES = r"attn_(q|k|v|qkv)\.bias"
BIASES = rf"{QKV_BIASES}|(attn_output|ffn_(up|down))\.bias"
NORM_BIASES = r"\w+_norm\.bias"
QK_NORMS = r"attn_[qk]_norm\.weight"


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


class Architecture:
    model_type: ClassVar[str]  # transformers' name
    tensors: ClassVar[tuple[str, ...]]  # what it may have besides COMMON
    # Stored names that the gguf package's table lacks. Both sides are without a layer's prefix.
    names: ClassVar[dict[str, str]] = {}
    interleaved_rope = False  # whether the rows of Q and K are permuted into pairs
    partial_rope = False  # whether rope may span only a part of each head
    activations = "fp16"  # on a GPU
    bidirectional = False
    head_pooling = "cls"  # of an encoder's classifier, unless the file says

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.get = checkpoint.get
        self.blocks: int = checkpoint.get(".block_count", Count)
        # The last blocks may predict further tokens. We draft in other ways, and leave them out.
        self.layers: int = self.blocks - checkpoint.get(".nextn_predict_layers", int, 0)
        if not 0 < self.layers <= self.blocks:
            raise ModelError(f"{checkpoint.path} has an unusable nextn_predict_layers")

    def config(self) -> Fields:
        """Return a manifest's `decoder`. A subclass adds the fields of its family's config."""
        if not (self.bidirectional or self.get(".attention.causal", bool, True)):
            raise self.checkpoint.unsupported("attention in both directions")
        heads = self.heads()
        return {
            "architecture": self.model_type,
            "vocab_size": self.checkpoint.tensor("token_embd.weight").shape[0],
            "hidden_size": self.get(".embedding_length", Count),
            "intermediate_size": self.inner_size(self.layers - 1),
            "num_hidden_layers": self.layers,
            "num_attention_heads": heads.queries,
            "num_key_value_heads": heads.keys,
            "head_dim": heads.size,
            "max_position_embeddings": self.get(".context_length", Count),
            "tie_word_embeddings": "output.weight" not in self.checkpoint.tensors,
        }

    def head(self) -> list[HeadLayer]:
        """Return a classifier's layers, or none."""
        if "cls.output.weight" in self.checkpoint.tensors:
            raise self.checkpoint.unsupported(f"a classifier on a {self.model_type} model")
        return []

    def heads(self, layer: int = 0) -> Heads:
        """A hybrid's file may count KV heads for each layer, with 0 for its recurrent ones."""
        queries = self.get(".attention.head_count", Count)
        keys = self.for_each_layer(".attention.head_count_kv", int, queries)
        size = self.get(".embedding_length", Count) // queries
        heads = Heads(
            queries, keys[layer] or max(keys), self.get(".attention.key_length", Count, size)
        )
        if min(heads) < 1 or heads.queries % heads.keys:
            raise ModelError(f"{self.checkpoint.path} has unusable sizes for attention: {heads}")
        return heads

    def inner_size(self, layer: int) -> int:
        """Return the width of a layer's MLP, or of its experts if it has none."""
        dense, tensors = f"blk.{layer}.ffn_down.weight", self.checkpoint.tensors
        experts = None if dense in tensors else tensors.get(f"blk.{layer}.ffn_down_exps.weight")
        return (experts or self.checkpoint.tensor(dense)).shape[-1]

    def experts(self) -> tuple[int, int]:
        """Return the number of experts, and how many of them a token goes to."""
        count, used = (self.get(f".expert_{key}", Count) for key in ("count", "used_count"))
        if used > count:
            raise ModelError(f"{self.checkpoint.path} sends a token to {used} of {count} experts")
        if self.get(".expert_weights_scale", float, 0) not in (0, 1):
            raise self.checkpoint.unsupported("an expert_weights_scale")
        return count, used

    def rope(self) -> RopeFields:
        return read_rope(self.checkpoint, self.rope_size())

    def rope_size(self) -> int:
        head = self.heads().size
        size: int = self.get(".rope.dimension_count", Count, head)
        if size % 2 or size > head or (size < head and not self.partial_rope):
            raise self.checkpoint.unsupported(f"rope over {size} of a head's {head} values")
        return size

    def windows(self, period: int) -> list[int]:
        """Return each layer's window. Unless the file says, every `period`th layer has none."""
        key = ".attention.sliding_window_pattern"
        local = self.get(key, int | list[int | bool], period)
        if isinstance(local, list):
            local = self.for_each_layer(key, int | bool, 0)
        else:
            local = [not local or (layer + 1) % local for layer in range(self.layers)]
        size = self.get(".attention.sliding_window", int, 0)
        return [size if each else 0 for each in local]

    def for_each_layer(self, key: str, kind: Any, default: Any) -> list[Any]:
        """Read a key that has either one value for all layers, or a list."""
        values = self.get(key, kind | list[kind], default)
        if not isinstance(values, list):
            return [values] * self.layers
        if len(values) != self.blocks:
            raise ModelError(f"{self.checkpoint.path} has {key[1:]} for {len(values)} layers")
        return values[: self.layers]

    def parts(self, name: str) -> list[str]:
        """Return the names to read for a matrix, which the converter may have cut into several."""
        return [name]

    def stored_name(self, name: str) -> str:
        """Return the file's name for a tensor that a layer asks for by transformers' name."""
        layer = re.match(r"layers\.(\d+)\.", name)
        if own := self.names.get(name[layer.end() :] if layer else name):
            return f"blk.{layer[1]}.{own}" if layer else own
        spellings = (prefix + name for prefix in ("model.", "transformer.", ""))
        found = (self._table.get_name(each, (".weight", ".bias")) for each in spellings)
        return next(filter(None, found), name)

    def has(self, name: str) -> bool:
        stored = self.stored_name(name)
        return not self.checkpoint.tensors.keys().isdisjoint((stored, _fused(stored)))

    def read(self, name: str) -> Rows:
        """Return a tensor as transformers has it: undo here what llama.cpp's converter did."""
        stored = self.stored_name(name)
        if not (projection := PROJECTION.fullmatch(stored)):
            return self.stored(stored)
        which, heads = projection[2], self.heads(int(projection[1]))
        if stored in self.checkpoint.tensors or not self.has(name):
            rows = self.stored(stored)
        else:
            rows = self.stored(_fused(stored)).take(_share_of_qkv(which, heads))
        if self.interleaved_rope and which != "v" and rows.shape[0] % heads.size == 0:
            return rows.transpose_rows(heads.size // 2, 2)
        return rows

    def stored(self, name: str) -> Rows:
        return Rows.read(self.checkpoint.tensor(name))

    @functools.cached_property
    def _table(self) -> gguf.TensorNameMap:
        return gguf.get_tensor_name_map(IDS[self.checkpoint.architecture], self.layers)


def _fused(name: str) -> str:
    return PROJECTION.sub(r"blk.\1.attn_qkv.\3", name)


def _share_of_qkv(which: str, heads: Heads) -> slice:
    """Count from the end, since a gate may lie among the queries."""
    values = -heads.keys * heads.size
    keys = 2 * values
    return {"q": slice(keys), "k": slice(keys, values), "v": slice(values, None)}[which]
