"""SigLIP, with the two ways in which SmolVLM and Gemma 3 reduce its patches to tokens."""

from torch import Tensor
from torch.nn import functional as F

from minivllm.errors import ModelError
from minivllm.models.vision.transformer import Layer, LayerNames, Tower, TowerWeights

NAMES = LayerNames(
    attention_norm="layer_norm1",
    qkv=["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    out="self_attn.out_proj",
    mlp_norm="layer_norm2",
    up="mlp.fc1",
    down="mlp.fc2",
)


class Siglip(Tower):
    def __init__(self, weights: TowerWeights, prefix: str) -> None:
        super().__init__(weights)
        config = self.config
        size, patch = config.hidden_size, config.patch_size
        embeddings = f"{prefix}.embeddings"
        self._patch = weights.dense(f"{embeddings}.patch_embedding", size, 3, patch, patch)
        table = f"{embeddings}.position_embedding.weight"
        self._positions = weights.floats(table, config.num_positions, size)
        prefixes = (f"{prefix}.encoder.layers.{i}." for i in range(config.num_layers))
        self.layers = [Layer(weights, each, NAMES) for each in prefixes]
        self._norm = weights.norm(f"{prefix}.post_layernorm")

    def embed(self, patches: Tensor) -> tuple[Tensor, None]:
        x = self._patch(patches.flatten(2)) + self._positions.unflatten(0, patches.shape[:2])
        return self.by_token(x), None


class SmolVLMTower(Siglip):
    def __init__(self, weights: TowerWeights) -> None:
        super().__init__(weights, "vision_model")
        shape = self.config.output_size, self.config.hidden_size * self.config.merge_size**2
        self._project = weights.dense("connector.modality_projection.proj", *shape, bias=False)

    def merge(self, x: Tensor) -> Tensor:
        return self._project(self._norm(x).flatten(1))


class Gemma3Tower(Siglip):
    def __init__(self, weights: TowerWeights) -> None:
        try:
            super().__init__(weights, "vision_tower.vision_model")
        except ModelError:  # transformers 5 saves it one level up
            super().__init__(weights, "vision_tower")
        size, outputs = self.config.hidden_size, self.config.output_size
        prefix = "multi_modal_projector"
        self._scale = 1 + weights.floats(f"{prefix}.mm_soft_emb_norm.weight", size)
        self._projection = weights.floats(f"{prefix}.mm_input_projection_weight", size, outputs)

    def merge(self, x: Tensor) -> Tensor:
        pooled = self._norm(x).mean(1)
        return F.rms_norm(pooled, pooled.shape[1:], self._scale, self.config.eps) @ self._projection
