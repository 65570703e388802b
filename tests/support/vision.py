"""Tiny random checkpoints that see, pictures for them, and transformers as the oracle."""

import base64
import io
import struct
import zlib

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support import tiny

TOKENS = {
    "smolvlm": [
        *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
        *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
    ],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "qwen": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
}
PLACEHOLDERS = {
    "smolvlm": "<image>",
    "gemma3": "<start_of_image>",
    "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
}
PARTS = (
    "{% for part in m.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text | trim }}{% endfor %}"
)
TEMPLATE = "<s>{% for m in messages %}{{ m.role }}: CONTENT</s>{% endfor %}assistant:"
EITHER = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{PARTS}{{% endif %}}"
TOWER = {"hidden_size": 24, "intermediate_size": 37, "patch_size": 4}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 3}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
TEXT = {"vocab_size": tiny.VOCAB_SIZE, "max_position_embeddings": 2048, "eos_token_id": 2}


def _smolvlm(tokenizer, ids):
    config = transformers.Idefics3Config(
        text_config=tiny.LLAMA | TEXT | {"model_type": "llama", "pad_token_id": 0},
        vision_config=SIGLIP | {"image_size": 26},  # as in SmolVLM 2.2B, the patches leave a rim
        scale_factor=2,
        image_token_id=ids[0],
        pad_token_id=0,
    )
    sizes = {"size": {"longest_edge": 78}, "max_image_size": {"longest_edge": 26}}
    images = transformers.Idefics3ImageProcessorPil(**sizes, **COLOURS)
    return config, transformers.Idefics3Processor(images, tokenizer, image_seq_len=9)


def _gemma3(tokenizer, ids):
    """An image has 324 patches, and 81 tokens: more than a window."""
    config = transformers.Gemma3Config(
        text_config=tiny.GEMMA3 | TEXT,
        vision_config=SIGLIP | {"image_size": 72, "vision_use_head": False},
        mm_tokens_per_image=81,
        image_token_index=ids[0],
        boi_token_index=ids[1],
        eoi_token_index=ids[2],
    )
    named = dict(zip(("image_token", "boi_token", "eoi_token"), TOKENS["gemma3"], strict=True))
    tokenizer._set_model_specific_special_tokens(named)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 72, "width": 72}, **COLOURS)
    return config, transformers.Gemma3Processor(images, tokenizer, image_seq_length=81)


class QwenProcessor(transformers.Qwen3VLProcessor):
    def check_argument_for_proper_class(self, name, argument):
        """It has no processor for videos, which would need torchvision."""


def _qwen(tokenizer, ids):
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
    tower = {"depth": 2, "num_heads": 3, "out_hidden_size": 54, "num_position_embeddings": 25}
    config = transformers.Qwen3_5Config(
        text_config=tiny.QWEN3_5 | TEXT | {"rope_parameters": rope | {"mrope_section": [4, 3, 2]}},
        vision_config=TOWER | tower,
        image_token_id=ids[0],
        vision_start_token_id=ids[1],
        vision_end_token_id=ids[2],
        video_token_id=ids[3],
    )
    size = {"shortest_edge": 16 * 16, "longest_edge": 80 * 80}
    images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4, **COLOURS)
    return config, QwenProcessor(images, tokenizer)


class Checkpoint:
    def __init__(self, folder, family):
        self.folder, self.family = folder, family
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(TOKENS[family], special_tokens=True)
        content = PARTS if family == "smolvlm" else EITHER  # as SmolVLM 2's, it takes only parts
        template = TEMPLATE.replace("CONTENT", content).replace("PLACEHOLDER", PLACEHOLDERS[family])
        tokenizer.chat_template = template
        make = {"smolvlm": _smolvlm, "gemma3": _gemma3, "qwen": _qwen}[family]
        config, self.processor = make(tokenizer, tokenizer.convert_tokens_to_ids(TOKENS[family]))
        torch.manual_seed(0)
        self.model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        for name, weight in self.model.named_parameters():
            weight.data.normal_(1 if weight.ndim == 1 and name.endswith("weight") else 0, 0.25)
        for part in (self.model, tokenizer, self.processor.image_processor):
            part.save_pretrained(folder)
        # Qwen3.5's model type decides its tokenizer's class, whatever was saved.
        self.processor.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def inputs(self, turns, **options):
        return oracle_inputs(self.processor, turns, **options)


def oracle_inputs(processor, turns, **options):
    """Each turn is a list of texts and pictures. The user and the assistant alternate."""
    messages = [
        {"role": ("user", "assistant")[at % 2], "content": [_oracle_part(each) for each in turn]}
        for at, turn in enumerate(turns)
    ]
    text = processor.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    images = [each for turn in turns for each in turn if not isinstance(each, str)]
    options |= {"add_special_tokens": False, "return_tensors": "pt"}
    return processor(text=[text], images=[images] if images else None, **options)


def _oracle_part(given):
    return {"type": "text", "text": given} if isinstance(given, str) else {"type": "image"}


@torch.no_grad()
def oracle_logprobs(model, inputs, reply):
    """Return the logprobs from which each token of a reply was drawn."""
    inputs, more = dict(inputs), torch.tensor([reply[:-1]], dtype=torch.long)
    tails = {"input_ids": more, "attention_mask": more * 0 + 1}
    for name in ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], tails.get(name, more * 0)], 1)
    return model(**inputs, logits_to_keep=len(reply)).logits[0].float().log_softmax(-1)


def picture(width, height, seed=0):
    """Blots of colour, with no symmetry."""
    blots = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(blots).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def claiming(width, height):
    """A PNG whose header gives this size. Its pixels would not decode."""
    png = saved(picture(1, 1))
    chunk = b"IHDR" + struct.pack(">2I", width, height) + png[24:29]
    return png[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:]


def in_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def part(given, **more):
    """An OpenAI part, from a text, a picture, a file's bytes, or a part."""
    if isinstance(given, str | dict):
        return {"type": "text", "text": given} if isinstance(given, str) else given
    return {"type": "image_url", "image_url": {"url": data_url(given), **more}}


def messages(*turns):
    return [
        {"role": ("user", "assistant")[at % 2], "content": list(map(part, turn))}
        for at, turn in enumerate(turns)
    ]
