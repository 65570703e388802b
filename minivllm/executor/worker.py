"""The worker: it holds the weights and the KV pool, and runs the steps that it is sent."""

import os
import time
from dataclasses import dataclass, field

import numpy as np
import structlog
import torch
from numpy.typing import NDArray

from minivllm.executor.devices import choose_device, choose_kernels
from minivllm.executor.pool_size import requested_length, size_pool
from minivllm.kernels.batch import BLOCK_SIZE, Batch
from minivllm.kernels.noise import stream_key
from minivllm.model.decoder import Decoder
from minivllm.model.spec import DecoderSpec
from minivllm.settings import EngineSettings
from minivllm.wire.messages import Manifest, Prefill, Sampling, Step, StepResult, WorkerReady

log = structlog.get_logger()


@dataclass
class Resident:
    """A sequence as the worker knows it. The scheduler could rebuild all of this."""

    tokens: list[int]
    sampling: Sampling
    stream: int
    table: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))


class Worker:
    def __init__(self, name: str, manifest: Manifest, settings: EngineSettings) -> None:
        began = time.monotonic()
        length = requested_length(settings, manifest.context_length)
        device = choose_device(settings)
        kernels = choose_kernels(settings, device)
        spec = DecoderSpec(**manifest.decoder)
        decoder = Decoder(spec, manifest.weight_files, settings.precision, kernels)

        block_bytes = kernels.block_bytes(decoder.attention)
        size = size_pool(settings, length, block_bytes, kernels.free_memory(), device.type == "cpu")
        pool = kernels.kv_pool(decoder.attention, size.blocks, decoder.rope(size.max_model_len))
        rows = settings.max_batch_tokens or max(kernels.max_batch_tokens, settings.max_batch_size)
        allowed = torch.ones(manifest.vocab_size, dtype=torch.bool)
        allowed[manifest.missing_tokens] = False

        self._kernels, self._pool, self._blocks_used = kernels, pool, 0
        self._sequences: dict[str, Resident] = {}
        self._batch = Batch(rows, settings.max_batch_size, size.max_model_len)
        self.runner = kernels.bind(lambda batch: decoder.forward(batch, pool), self._batch, allowed)
        self._warm_up()
        self.ready = WorkerReady(
            worker=name,
            pid=os.getpid(),
            blocks=size.blocks,
            block_size=BLOCK_SIZE,
            block_bytes=block_bytes,
            prefix_blocks=size.prefix_blocks,
            max_model_len=size.max_model_len,
            max_batch_tokens=rows,
            steps_in_flight=kernels.steps_in_flight,
        )
        log.info(
            "model loaded",
            model=manifest.name,
            on=kernels.describe(),
            kv_pool_tokens=size.blocks * BLOCK_SIZE,
            max_model_len=size.max_model_len,
            seconds=round(time.monotonic() - began, 1),
        )

    def run_step(self, step: Step) -> StepResult:
        began = time.perf_counter()
        self._update(step)
        self._batch.clear()
        if step.prefills:
            tokens = self.run_prefill(step.prefills, step.decodes)
        else:
            tokens = self.run_decode(step.decodes)
        seconds, rows = time.perf_counter() - began, self._batch.row_count
        return StepResult(self.ready.worker, step.number, tokens, rows, seconds, time.time())

    def run_decode(self, decodes: list[str]) -> dict[str, list[int]]:
        """One new token for each sequence, from its last token and its cached keys and values."""
        return self._run(self._add_decodes(decodes))

    def run_prefill(self, prefills: list[Prefill], decodes: list[str]) -> dict[str, list[int]]:
        """Chunks of prompts. Decodes ride in the same pass, which reads the weights only once."""
        drawing = self._add_decodes(decodes)
        for chunk in prefills:
            sequence, end = self._sequences[chunk.id], chunk.start + chunk.length
            self._batch.add_prefill(sequence.tokens[chunk.start : end], chunk.start, sequence.table)
            if end == len(sequence.tokens):
                self._add_draw(sequence)
                drawing.append(chunk.id)
        return self._run(drawing)

    def idle(self) -> bool:
        """Do a little of the work that a later step would have to do. False if there is none."""
        return self._kernels.warm_pool(self._pool, self._blocks_used)

    def _add_decodes(self, decodes: list[str]) -> list[str]:
        for request in decodes:
            sequence = self._sequences[request]
            self._batch.add_decode(sequence.tokens[-1], len(sequence.tokens) - 1, sequence.table)
            self._add_draw(sequence)
        return list(decodes)

    def _add_draw(self, sequence: Resident) -> None:
        how = sequence.sampling
        self._batch.add_draw(how.temperature, how.top_k, how.top_p, sequence.stream)

    def _run(self, drawing: list[str]) -> dict[str, list[int]]:
        sampled = dict(zip(drawing, self.runner.run(), strict=True))
        for request, token in sampled.items():
            self._sequences[request].tokens.append(token)
        return {request: [token] for request, token in sampled.items()}

    def _update(self, step: Step) -> None:
        for request in step.forget:
            del self._sequences[request]
        for new in step.new:
            stream = stream_key(new.sampling.seed, new.sampling.choice)
            self._sequences[new.id] = Resident(list(new.tokens), new.sampling, stream)
        for request, blocks in step.blocks.items():
            sequence = self._sequences[request]
            sequence.table = np.concatenate([sequence.table, blocks], dtype=np.int32)
            self._blocks_used = max(self._blocks_used, max(blocks) + 1)

    def _warm_up(self) -> None:
        """Compile the kernels now, so that the first request does not wait for it."""
        self._batch.add_decode(0, 0, np.zeros(1, np.int32))
        self._batch.add_draw(0, 0, 1, 0)
        self.runner.run()
