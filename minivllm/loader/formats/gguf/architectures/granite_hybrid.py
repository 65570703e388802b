"""Granite 4. The converter cuts the shared MLP's first projection in two."""

from typing import ClassVar

import numpy as np

from minivllm.loader.formats.gguf.architectures import hybrid
from minivllm.loader.formats.gguf.architectures.base import Fields
from minivllm.loader.formats.gguf.architectures.granite import Granite
from minivllm.loader.formats.gguf.rows import Rows

MAMBA = {"in_proj.weight": "ssm_in.weight", "conv1d.bias": "ssm_conv1d.bias", "D": "ssm_d"}


class GraniteHybrid(Granite):
    model_type = "granitemoehybrid"
    tensors = (
        *(hybrid.SSM, hybrid.SHARED_EXPERT, *Granite.tensors),
        r"ssm_(in\.weight|conv1d\.bias|d)",
    )
    names: ClassVar = hybrid.ssm_names("mamba", MAMBA)

    def config(self) -> Fields:
        heads, groups, state_size, head_size = hybrid.read_ssm_sizes(self)
        shared = self.checkpoint.tensor(self.stored_name("layers.0.shared_mlp.down.weight"))
        return super().config() | {
            "architecture": self.model_type,
            "recurrent": hybrid.layers_with(self, "ssm_conv1d.weight"),
            "shared_intermediate_size": shared.shape[-1],
            "mamba_n_heads": heads,
            "mamba_n_groups": groups,
            "mamba_d_state": state_size,
            "mamba_d_head": head_size,
            "mamba_d_conv": hybrid.read_taps(self, ".ssm.conv_kernel"),
            "mamba_conv_bias": any(hybrid.layers_with(self, "ssm_conv1d.bias")),
        }

    def rope_switch(self, uses_rope: bool) -> Fields:
        return {"uses_rope": uses_rope}

    def parts(self, name: str) -> list[str]:
        if "shared_mlp.input_linear" in name:
            return [name.replace("input_linear", part) for part in ("gate", "up")]
        return [name.replace("shared_mlp.output_linear", "shared_mlp.down")]

    def stored_name(self, name: str) -> str:
        if ".shared_mlp." not in name:
            return super().stored_name(name)
        _, layer, _, part, kind = name.split(".")
        suffix = "_shexp" if self.get(".expert_count", int, 0) else ""
        return f"blk.{layer}.ffn_{part}{suffix}.{kind}"

    def read(self, name: str) -> Rows:
        rows = super().read(name)
        if name.endswith("A_log"):
            return hybrid.as_log_rates(rows)
        return rows.map(np.ravel) if name.endswith("mamba.norm.weight") else rows
