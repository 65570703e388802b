"""Run a worker's steps, and go on in smaller parts when one runs out of memory."""

import contextlib
import time
from collections import deque
from dataclasses import dataclass

import numpy as np
import structlog
import torch

from minivllm.errors import RequestError
from minivllm.kernels.interface import MAX_RUNS, Kernels, Run
from minivllm.wire.messages import Prefill, Refused, Step, StepResult
from minivllm.wire.parts import Manifest, request_of
from minivllm.worker.grammars import Grammars
from minivllm.worker.loading import Seated
from minivllm.worker.resident import Collect, Resident
from minivllm.worker.speculation.guess import Guess, Guesser

Guesses = dict[str, Guess]  # by job
NO_MEMORY = "the worker ran out of memory, even with this request alone"

log = structlog.get_logger()


@dataclass(frozen=True)
class Flight:
    """A run that has started, and what to do with its outcome."""

    run: Run
    collectors: list[Collect]


class Stepper:
    def __init__(
        self,
        name: str,
        seated: Seated,
        kernels: Kernels,
        grammars: Grammars,
        model: Manifest,
        guesser: Guesser | None,
    ) -> None:
        self.blocks_used = 0  # no later block has been touched
        self.progress = 0  # rises with the host's work on a step, as the runner's does with its own
        self._name, self._seated, self._kernels = name, seated, kernels
        self._grammars, self._model, self._guesser = grammars, model, guesser
        self._guessed = False  # in the last step, so that its sequences' lengths are open
        self._sequences: dict[str, Resident] = {}
        self._flights: deque[tuple[Flight, StepResult]] = deque()
        self._results: list[StepResult] = []

    @property
    def busy(self) -> bool:
        return bool(self._flights)

    def note_use(self, blocks: list[int]) -> None:
        self.blocks_used = max(self.blocks_used, max(blocks, default=-1) + 1)

    def start(self, step: Step) -> None:
        """On a GPU this returns while the step, and perhaps the one before it, is still running."""
        self.land(leave=0 if self._guessed or step.guesses else MAX_RUNS - 1)
        self._update(step)
        result = StepResult(self._name, step.number)
        self._steer(step, result)
        decodes = [request for request in step.decodes if not self._sequences[request].failed]
        prefills = self._not_failed(step.prefills)
        guesses = self._guess(step, result)
        self._guessed = bool(guesses)
        if flight := self._attempt(prefills, decodes, guesses, result):
            self._flights.append((flight, result))
            return
        self.land()
        lasts = [Prefill(name, len(self._sequences[name].tokens) - 1, 1) for name in decodes]
        self._run_in_parts(lasts + prefills, result)
        self._results.append(result)

    def take_results(self, wait: bool = False) -> list[StepResult]:
        """Those of the steps that have ended. With `wait`, the oldest step is waited for."""
        self.land(leave=max(0, len(self._flights) - wait))
        results, self._results = self._results, []
        return results

    def run_decode(self, decodes: list[str], guesses: Guesses) -> Flight:
        """New tokens for each sequence, from its last token and its cached keys and values."""
        return self._run(*self._add_decodes(decodes, guesses))

    def run_prefill(self, prefills: list[Prefill], decodes: list[str], guesses: Guesses) -> Flight:
        """Chunks of prompts. Decodes ride in the same pass, which reads the weights only once."""
        draws, collectors = self._add_decodes(decodes, guesses)
        for chunk in prefills:
            draw, others = self._sequences[chunk.id].add_prefill(
                self._seated.batch, chunk.start, chunk.length
            )
            collectors += others
            if draw is not None:
                draws[chunk.id] = draw
        return self._run(draws, collectors)

    def _steer(self, step: Step, result: StepResult) -> None:
        """Penalties and grammars need the last sample on the host, so a GPU does wait for these."""
        for job in [*step.decodes, *[chunk.id for chunk in step.prefills]]:
            sequence = self._sequences[job]
            if sequence.follows_tokens and sequence.steerer and not sequence.failed:
                self.land()
                self.progress += 1
                try:
                    sequence.steerer.follow(sequence.tokens)
                except RequestError as error:
                    self._fail(job, error, result)

    def _guess(self, step: Step, result: StepResult) -> Guesses:
        """Those that have found candidates."""
        if not (self._guesser and step.guesses):
            return {}
        began, ends = time.perf_counter(), self._model.eos_tokens
        asked = ((self._sequences[job], room) for job, room in step.guesses.items())
        guesses = [Guess(sequence, room, ends) for sequence, room in asked if not sequence.failed]
        with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
            self._guesser.propose(guesses)
        result.guessing_seconds = time.perf_counter() - began
        return {guess.sequence.id: guess for guess in guesses if guess.tokens}

    def _fail(self, job: str, error: RequestError, result: StepResult) -> None:
        self._sequences[job].failed = True
        result.failed[job] = Refused.because(request_of(job)[0], error)

    def _attempt(
        self, prefills: list[Prefill], decodes: list[str], guesses: Guesses, result: StepResult
    ) -> Flight | None:
        """None if memory ran out, or if nothing is left to do."""
        if not (prefills or decodes):
            return None
        self._seated.batch.clear()
        with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
            if prefills:
                return self.run_prefill(prefills, decodes, guesses)
            return self.run_decode(decodes, guesses)
        result.short_of_memory = True
        log.warning("out of memory in a step", rows=self._seated.batch.row_count)
        self._kernels.release_memory()  # only now has the error let go of the step's tensors
        return None

    def _run_in_parts(self, chunks: list[Prefill], result: StepResult) -> None:
        """Try again, then in halves. A request fails only if one token of it cannot run alone."""
        chunks = self._not_failed(chunks)
        if flight := self._attempt(chunks, [], {}, result):
            _record(flight, result)
        elif sum(chunk.length for chunk in chunks) > 1:
            for half in _halves(chunks):
                self._run_in_parts(half, result)
        elif chunks:
            self._fail(chunks[0].id, RequestError(NO_MEMORY, "out_of_memory", status=503), result)

    def _not_failed(self, chunks: list[Prefill]) -> list[Prefill]:
        return [chunk for chunk in chunks if not self._sequences[chunk.id].failed]

    def _add_decodes(
        self, decodes: list[str], guesses: Guesses
    ) -> tuple[dict[str, int], list[Collect]]:
        batch, plain = self._seated.batch, [job for job in decodes if job not in guesses]
        draws = {job: self._sequences[job].add_decode(batch) for job in plain}
        return draws, [guess.add_to(batch) for guess in guesses.values()]

    def _run(self, draws: dict[str, int], collectors: list[Collect]) -> Flight:
        run = self._seated.runner.start()
        awaited = [self._sequences[job].await_draw(draw) for job, draw in draws.items()]
        return Flight(run, collectors + awaited)

    def land(self, leave: int = 0) -> None:
        """Finish the flights that are over, and wait for others until `leave` are left."""
        while len(self._flights) > leave or (self._flights and self._flights[0][0].run.done()):
            flight, result = self._flights.popleft()
            _record(flight, result)
            self._results.append(result)

    def _update(self, step: Step) -> None:
        for request in step.forget:
            del self._sequences[request]
        for new in step.new:
            self._sequences[new.id] = Resident(new, self._grammars, self._model.pooling)
        for request, blocks in step.blocks.items():
            sequence = self._sequences[request]
            sequence.table = np.concatenate([sequence.table, blocks], dtype=np.int32)
            self.note_use(blocks)


def _record(flight: Flight, result: StepResult) -> None:
    outcome = flight.run.wait()
    for collect in flight.collectors:
        collect(outcome, result)
    result.padding += outcome.padding
    result.seconds += outcome.seconds
    result.sampled_at = time.time()


def _halves(chunks: list[Prefill]) -> tuple[list[Prefill], list[Prefill]]:
    if len(chunks) > 1:
        return chunks[: len(chunks) // 2], chunks[len(chunks) // 2 :]
    whole, half = chunks[0], chunks[0].length // 2
    rest = Prefill(whole.id, whole.start + half, whole.length - half)
    return [Prefill(whole.id, whole.start, half)], [rest]
