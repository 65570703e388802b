"""A model on transformers' layers. A trial at the start shows whether packed steps suit it."""

import inspect
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from minivllm.errors import ModelError
from minivllm.kernels.batch import BLOCK_SIZE, Batch, LogprobsRequest
from minivllm.kernels.cache_spec import cache_groups
from minivllm.kernels.interface import FLOATS, Backend, TorchLayers, TorchStep
from minivllm.kernels.reference.backend import ReferenceBackend
from minivllm.models.config import Unsupported, read_windows
from minivllm.models.transformers.attention import PagedAttention, Survey, Switch
from minivllm.models.transformers.config import TransformersConfig, read_config, refusal

TRIAL_TOKENS = 16
# Of a row's logits, as a share of their length. 16-bit arithmetic differs this much by itself.
TOLERANCE = {torch.float32: 0.002, torch.float16: 0.03, torch.bfloat16: 0.15}


class TransformersModel:
    def __init__(
        self, spec: TransformersConfig, files: dict[str, str], precision: str, backend: Backend
    ) -> None:
        """`files` has the path of the file that holds each tensor."""
        config = read_config(spec.config)
        stored = config.dtype if config.dtype in TOLERANCE else torch.float32
        dtype = backend.torch_dtype(FLOATS.get(precision), stored)
        self.precision = next(name for name, each in FLOATS.items() if each == dtype)
        self._spec = spec
        self._place = backend.place
        try:
            model, missing = _load(spec, config, files, dtype)
            self._model = model.to(backend.place).requires_grad_(False)
            self._try_out(Survey(_masked_windows(model)), TOLERANCE[dtype])
        except (MemoryError, torch.OutOfMemoryError, ModelError):
            raise
        except Exception as error:  # the layers are not ours, and may fail in any way
            raise refusal(spec.architecture, " ".join(str(error).split())[:500]) from None
        if missing:
            raise ModelError(f"the checkpoint has no tensor {min(missing)} of the right size")

    @torch.no_grad()
    def _forward(self, step: TorchStep) -> tuple[Tensor, Tensor]:
        selected: list[Tensor] = []

        def only_sampled(_: Any, inputs: tuple[Tensor]) -> Tensor:
            selected.append(inputs[0][0, step.selected])
            return selected[0][None, step.logit_rows]

        self._switch.to = PagedAttention(iter(self.layers.attention), step.attend)
        with self._model.get_output_embeddings().register_forward_pre_hook(only_sampled):
            logits = self._call(step.tokens, position_ids=step.positions[None])
        return selected[0], logits

    def _call(self, tokens: Tensor, **more: Any) -> Tensor:
        logits: Tensor = self._model(tokens[None], use_cache=False, **more).logits[0]
        return logits

    def _try_out(self, survey: Survey, tolerance: float) -> None:
        count = min(TRIAL_TOKENS, self._spec.max_position_embeddings)
        tokens = np.random.default_rng(0).integers(self._spec.vocab_size, size=count).tolist()
        whole = torch.tensor(tokens, device=self._place)
        expected = self._call(whole)[count // 2 :].float().cpu()
        self._switch = Switch(self._model)
        self._switch.to = survey
        self._call(whole)
        if not survey.layers:
            raise Unsupported("its layers never call transformers' AttentionInterface")
        self.layers = TorchLayers(self._forward, survey.layers, self._spec.hidden_size)
        errors = (self._second_half(tokens) - expected).norm(dim=1) / expected.norm(dim=1)
        if not errors.median() <= tolerance:  # the median, since one row's experts may be a tie
            raise Unsupported("in packed steps its layers do not give transformers' own results")

    def _second_half(self, tokens: list[int]) -> Tensor:
        """The second half's logits, with the first in the pool and another sequence before it."""
        backend = ReferenceBackend(self._place)
        half = len(tokens) // 2
        pools = [backend.kv_pool(g, 2, BLOCK_SIZE) for g in cache_groups(self.layers.attention)]
        batch = Batch(2 * len(tokens), 2, BLOCK_SIZE, len(pools))
        allowed = torch.ones(self._spec.vocab_size, dtype=torch.bool)
        runner = backend.bind_torch(self.layers, batch, pools, allowed)
        ours, other = np.arange(2, dtype=np.int32)[:, None]
        batch.add_prefill(tokens[:half], 0, ours)
        runner.start().wait()
        batch.clear()
        batch.add_prefill(tokens[::-1], 0, other)
        batch.add_prefill(tokens[half:], half, ours)
        for row in range(len(tokens), batch.row_count):
            batch.add_prompt_logprob(row, LogprobsRequest(0, 0))
        runner.start().wait()
        return runner.logits()


def _masked_windows(model: Any) -> list[int]:
    """The windows that layers leave to a mask. A config may name one that nothing uses."""
    slides = hasattr(inspect.getmodule(model), "create_sliding_window_causal_mask")
    return read_windows(model.config.get_text_config()) if slides else []


def _load(
    spec: TransformersConfig, config: Any, files: dict[str, str], dtype: torch.dtype
) -> tuple[Any, list[str]]:
    """The model, and the tensors that it lacks. transformers sees only the files we hashed."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        links = {path: f"{number}.safetensors" for number, path in enumerate({*files.values()})}
        for path, name in links.items():
            Path(folder, name).symlink_to(Path(path).resolve())
        places = {key: links[path] for key, path in files.items()}
        index = json.dumps({"metadata": {}, "weight_map": places})
        Path(folder, "model.safetensors.index.json").write_text(index)
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            generation_config=transformers.GenerationConfig(),
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model, report = loaded
    missing = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if spec.tie_word_embeddings:  # or the checkpoint has no head, and is only for embeddings
        head = model.get_output_embeddings()
        own = tuple(f"{name}." for name, module in model.named_modules() if module is head)
        missing = [name for name in missing if not name.startswith(own)]
    return model, missing
