"""Qwen3.5's tower: any grid of patches, with stretched position embeddings and a two-axis rope."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from minivllm.models.vision.transformer import Layer, LayerNames, Tower, TowerWeights

NAMES = LayerNames("norm1", ["attn.qkv"], "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")


class QwenTower(Tower):
    def __init__(self, weights: TowerWeights) -> None:
        super().__init__(weights)
        config = self.config
        size, side = config.hidden_size, math.isqrt(config.num_positions)
        kernel = 3, config.temporal_patch_size, config.patch_size, config.patch_size
        self._patch = weights.dense("visual.patch_embed.proj", size, *kernel)
        table = weights.floats("visual.pos_embed.weight", config.num_positions, size)
        self._positions = table.T.reshape(1, size, side, side)
        half = size // config.num_heads // 2
        exponents = torch.arange(0, half, 2, device=weights.place) / half
        self._frequencies = 1 / config.rope_theta**exponents
        prefixes = (f"visual.blocks.{i}." for i in range(config.num_layers))
        self.layers = [Layer(weights, each, NAMES) for each in prefixes]
        merged = size * config.merge_size**2
        self._norm = weights.norm("visual.merger.norm")
        self._up = weights.dense("visual.merger.linear_fc1", merged, merged)
        self._down = weights.dense("visual.merger.linear_fc2", config.output_size, merged)

    def embed(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """The tower was made for video, so an image is repeated to fill a patch's frames."""
        grid = patches.shape[:2]
        frames = torch.stack([patches] * self.config.temporal_patch_size, 3)
        positions = F.interpolate(self._positions, grid, mode="bilinear", align_corners=True)
        x = self._patch(frames.flatten(2)) + positions[0].permute(1, 2, 0)
        axes = torch.meshgrid([torch.arange(n, device=x.device) for n in grid], indexing="ij")
        angles = self.by_token(torch.stack(axes, -1))[..., None] * self._frequencies
        angles = angles.flatten(1).repeat(1, 2)
        return self.by_token(x), torch.stack([angles.cos(), angles.sin()])

    def merge(self, x: Tensor) -> Tensor:
        return self._down(F.gelu(self._up(self._norm(x).flatten(1))))
