"""Vision towers, in torch. Each turns an image into the embeddings of its tokens."""

from minivllm.models.vision.qwen import QwenTower
from minivllm.models.vision.siglip import Gemma3Tower, SmolVLMTower
from minivllm.models.vision.transformer import Tower

# By `VisionConfig.family`.
TOWERS: dict[str, type[Tower]] = {"smolvlm": SmolVLMTower, "gemma3": Gemma3Tower, "qwen": QwenTower}
