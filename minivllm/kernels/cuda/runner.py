"""Start a step on the GPU and return at once: copy in, replay a CUDA graph or launch, copy out."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from minivllm.kernels.batch import Batch
from minivllm.kernels.cuda.gpu import Device, Work
from minivllm.kernels.cuda.inputs import InputBuffer, Inputs
from minivllm.kernels.cuda.sampling import Sampler, resample
from minivllm.kernels.cuda.tiling import Tiling
from minivllm.kernels.interface import MAX_RUNS, Outcome, Run
from minivllm.kernels.logit_ops import AdjustLogits, GatherLogprobs

GRAPH_ROWS = 512  # a larger step should keep the device busy for longer than launching it takes
OUTPUT_ALIGNMENT = 64  # cuBLAS's fast kernels need aligned rows, and GPT-2's vocabulary is odd


def bucket_sizes(max_rows: int, max_sequences: int) -> list[int]:
    """Return the row counts that get a CUDA graph. Every batch of decodes fits one."""
    largest = min(max_rows, max(GRAPH_ROWS, max_sequences))
    sizes = [1]
    while (last := sizes[-1]) < largest:
        sizes.append(min(largest, last + min(last, max(16, last // 128 * 16))))
    return sizes


class _Slot:
    """Pinned memory for one run, which the device may be copying while the next is filled."""

    def __init__(self, device: Device, batch: Batch) -> None:
        self.inputs = InputBuffer(device.pinned(InputBuffer.size(batch)), batch)
        self.results = device.pinned(2 * len(batch.samples)).view(2, -1)


class CudaRunner:
    def __init__(
        self,
        device: Device,
        forward: Callable[[Inputs], tuple[Tensor, Tensor | None]],
        sample: Sampler,
        batch: Batch,
        tilings: Sequence[Tiling],
        allowed: Tensor,
        dtype: torch.dtype,
    ) -> None:
        self._device = device
        self._forward = forward
        self._sample = sample
        self._batch = batch
        self._tilings = tilings
        self._progress = 0
        samples = len(batch.samples)
        place = device.place
        words = torch.zeros(InputBuffer.size(batch), dtype=torch.int32, device=place)
        self._inputs = InputBuffer(words, batch)
        self._results = torch.zeros(2, samples, dtype=torch.int32, device=place)  # for one copy
        self._sampled, self._not_finite = self._results
        self._logits = torch.empty(samples, len(allowed), dtype=dtype, device=place)
        padding = torch.zeros(OUTPUT_ALIGNMENT, dtype=torch.int8)
        self._allowed = torch.cat([allowed.to(torch.int8), padding]).to(place)
        self._slots = itertools.cycle([_Slot(device, batch) for _ in range(MAX_RUNS)])
        self._buckets: list[int] = []
        self._graphs: dict[tuple[int, bool], Work] = {}  # by rows, and whether any has an adapter
        self.replays = True  # the self-check turns it off, to launch the same steps directly

    def capture(self, adapters: bool) -> None:
        """With `adapters` each bucket has a second graph, so that other steps launch no LoRA."""
        self._buckets = bucket_sizes(len(self._batch.tokens), len(self._batch.spans))
        keys = [(n, adapted) for n in reversed(self._buckets) for adapted in {adapters, False}]
        works: list[Work] = [functools.partial(self._compute_padded, *key) for key in keys]
        self._graphs = dict(zip(keys, self._device.capture(works), strict=True))

    def claim_memory(self, adapters: bool) -> None:
        """Run the largest step, all padding. torch keeps its memory for all later steps."""
        if (rows := len(self._batch.tokens)) not in self._buckets:
            self._device.submit(lambda: self._compute_padded(rows, adapters)).wait()

    def start(self) -> Run:
        """Logits adjustment, logprobs and pooling, if a step has any, run outside the graph."""
        batch = self._batch
        slot = next(self._slots)
        # The caller refills the batch while the device works, so `work` and `wait` use copies.
        real, selected, samples = batch.row_count, batch.selected_count, batch.sample_count
        pools, adapted, embeddings = batch.pools, batch.adapted, batch.embeddings
        index = bisect.bisect_left(self._buckets, real)
        rows = self._buckets[index] if index < len(self._buckets) else real
        used = slot.inputs.fill(batch, self._tilings, rows)
        vocabulary = self._logits.shape[1]
        adjust = AdjustLogits(batch.adjustments, vocabulary) if batch.adjustments else None
        gather = GatherLogprobs(batch.logprob_requests)
        hidden: list[Tensor] = []

        def work() -> None:
            self._inputs.words[:used].copy_(slot.inputs.words[:used], non_blocking=True)
            previous = self._sampled.clone() if adjust and adjust.has_pending else None
            # A graph selects no more rows than it can sample from, and is given no embeddings.
            if pools or embeddings or not self.replays or (rows, adapted) not in self._graphs:
                inputs = self._padded_inputs(rows, (selected, max(1, samples)) if pools else None)
                states = self._compute(replace(inputs, adapted=adapted, embeddings=embeddings))
                if pools:
                    hidden.append(states.to("cpu", non_blocking=True))
            else:
                self._graphs[rows, adapted]()
            if adjust:
                adjusted = adjust.apply(self._logits, previous)
                resample(self._sample, self._padded_inputs(rows), *adjusted, self._allowed)
            gather.launch(self._logits, self._sampled)
            slot.results.copy_(self._results, non_blocking=True)

        def wait() -> Outcome:
            seconds = ticket.wait()
            self._progress += 1
            tokens, marks = slot.results[:, :samples].tolist()
            not_finite = set(itertools.compress(range(samples), marks))
            states = hidden[0].float().numpy() if pools else None
            return Outcome(tokens, gather.read(), states, rows - real, seconds, not_finite)

        ticket = self._device.submit(work)
        return Run(ticket.done, wait)

    def logits(self) -> Tensor:
        self._device.submit(lambda: None).wait()
        return self._logits[: self._batch.sample_count].to("cpu", torch.float32, copy=True)

    def progress(self) -> int:
        return self._progress

    def _padded_inputs(self, rows: int, counts: tuple[int, int] | None = None) -> Inputs:
        """`counts` are the selected rows and the samples; by default, the most for `rows`."""
        selected, samples = counts or (min(rows, len(self._sampled)),) * 2
        sequences = min(rows, len(self._batch.spans))
        grids = [tiling.grids(rows) for tiling in self._tilings]
        parts = self._inputs.parts, self._inputs.group_parts
        results = self._sampled, self._not_finite
        return Inputs(self._batch, rows, selected, samples, sequences, grids, *parts, *results)

    def _compute_padded(self, rows: int, adapted: bool) -> None:
        self._compute(replace(self._padded_inputs(rows), adapted=adapted))

    def _compute(self, inputs: Inputs) -> Tensor:
        """Launch the model and the sampler. For capture, this must not read the batch or wait."""
        hidden, logits = self._forward(inputs)
        if logits is not None:
            self._logits[: inputs.samples].copy_(logits)  # or every graph would keep its own
            self._sample(inputs, logits, self._allowed)
        return hidden
