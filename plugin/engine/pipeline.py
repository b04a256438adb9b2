"""Running the scheduler's steps on the device, one ahead of reading their tokens.

A step is enqueued before the host knows what the step before it chose, so the device never waits for Python.
The sampler puts those tokens into the new step's input on the device.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pagedcl.cache.block_manager import Chunk
from pagedcl.cl_kernels.launch import Rows
from pagedcl.cl_kernels.sampling import Choices, Sampler, UnreadToken
from pagedcl.engine.request import Completion, FinishReason, Request
from pagedcl.engine.scheduler import Scheduler
from pagedcl.errors import DeviceError, Error, ModelError
from pagedcl.runtime.decoder import PagedDecoder
from pagedcl.runtime.paged_runner import NOT_FINITE, Binding
from pagedcl.runtime.step import StepInputs
from pagedcl.transformations.report import FURTHEST_POSITIONS


class _Launched(NamedTuple):
    requests: list[Request]  # one for each row of the choices
    choices: Choices


@dataclass
class Totals:
    steps: int = 0
    computed_tokens: int = 0  # that went through the model
    generated_tokens: int = 0


class Pipeline:
    """Not thread-safe: `Access` guards it."""

    def __init__(self, decoder: PagedDecoder, scheduler: Scheduler, eos_token_ids: frozenset[int]) -> None:
        self.decoder, self.scheduler = decoder, scheduler
        self.unfinished: dict[Request, None] = {}  # in order of arrival
        self.totals = Totals()
        self.failure: DeviceError | None = None  # why the device can no longer be used
        self._eos_token_ids = eos_token_ids
        self._sampler = Sampler(decoder.device, decoder.vocabulary, scheduler.max_sequences)
        self._in_flight: _Launched | None = None
        self.outbox: deque[tuple[Request, Completion]] = deque()  # deltas that listeners have yet to hear

    def add(self, samples: list[Request]) -> None:
        """Queue the samples of one prompt."""
        if self.failure:
            raise self.failure
        if samples[0].options.max_new_tokens == 0:
            for request in samples:
                self.end(request, "length")
            return
        self.unfinished |= dict.fromkeys(samples)
        self.scheduler.add(samples)

    def add_fork(self, parent: Request, child: Request) -> None:
        self.unfinished[child] = None
        self.scheduler.add_fork(parent, child)

    def end(self, request: Request, reason: FinishReason, error: Error | None = None) -> None:
        if not request.finished:
            self._deliver(request, request.end(reason, error))

    def step(self) -> None:
        """Enqueue a step, and read the tokens of the one before."""
        self._guarded(self._step)

    def drain(self) -> None:
        """Read the tokens of the step that is running."""
        self._guarded(self._collect)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # the running requests could well cause it again
            self._recover(self._explained(error))
        except BaseException:  # Ctrl-C, at any line above
            self._recover(None)
            raise

    def _step(self) -> None:
        """The host waits only while the model runs, and knows every earlier token by the time it samples."""
        chunks = self.scheduler.schedule()
        sampled = [request for request, chunk in chunks.items() if chunk.end == request.length]
        logits = self._run(self._prepare(chunks), chunks) if chunks else None
        self._collect()
        if logits and sampled:
            self._sample(logits, sampled)
        elif logits:
            self.decoder.device.queue.finish()  # or a long prompt would queue more work than Ctrl-C can stop

    def _prepare(self, chunks: dict[Request, Chunk]) -> Binding:
        token_ids: list[int] = []
        logit_rows, unread = [], []
        for request, chunk in chunks.items():
            token_ids += request.tokens(chunk.start, chunk.end)
            if chunk.end == request.length:
                if request.unread_row is not None:
                    unread.append(UnreadToken(len(token_ids), request.unread_row))
                    token_ids.append(0)
                logit_rows.append(len(token_ids) - 1)
        groups = self.scheduler.blocks.groups
        tokens = {"input_ids": token_ids}
        if self.decoder.position_switch:  # as if the prompt were read at once, and then a token at a time
            tokens[FURTHEST_POSITIONS] = [
                max(position, len(request.prompt) - 1)
                for request, chunk in chunks.items()
                for position in range(chunk.start, chunk.end)
            ]
        prepared = self.decoder.prepare(StepInputs.of(chunks.values(), groups, tokens, logit_rows))
        if unread:
            self._sampler.feed(prepared.token_ids, unread)
        return prepared

    def _run(self, prepared: Binding, chunks: dict[Request, Chunk]) -> Rows:
        logits = self.decoder.run(prepared)
        self.totals.steps += 1
        for request, chunk in chunks.items():
            self.scheduler.computed(request)
            self.totals.computed_tokens += chunk.end - chunk.start
        return logits

    def _sample(self, logits: Rows, requests: list[Request]) -> None:
        params = [request.sampling_params() for request in requests]
        adjustments = {row: each for row, request in enumerate(requests) if (each := request.adjustments())}
        self._in_flight = _Launched(requests, self._sampler.sample(logits, params, adjustments))
        for row, request in enumerate(requests):
            request.unread_row = row

    def _collect(self) -> None:
        launched, self._in_flight = self._in_flight, None
        if not launched:
            return
        for request, choice in zip(launched.requests, launched.choices.wait(), strict=True):
            request.unread_row = None
            if request.finished:  # it was cancelled, or ended while this step was on its way
                continue
            if math.isfinite(choice["score"]):
                self.totals.generated_tokens += 1
                self._deliver(request, request.accept(choice, self._eos_token_ids))
            else:
                self.end(request, "error", ModelError(NOT_FINITE))

    def _deliver(self, request: Request, delta: Completion) -> None:
        if request.finished:
            self.scheduler.remove(request)
            self.unfinished.pop(request, None)
        if request.listener:
            self.outbox.append((request, delta))

    def _explained(self, cause: Exception) -> Error:
        try:
            self.decoder.device.queue.finish()
        except Exception:
            self.failure = DeviceError(f"the device was lost ({cause}); restart the program to use it again")
        error = self.failure or (
            cause if isinstance(cause, Error) else DeviceError(f"a step failed: {cause!r}")
        )
        if error is not cause:
            error.__cause__ = cause
        return error

    def _recover(self, error: Error | None) -> None:
        """Rebuild the state of a step that stopped halfway. An error ends the requests that were in it."""
        failed = list(self.unfinished if self.failure else self.scheduler.running) if error else []
        self._in_flight = None
        self.unfinished = {request: None for request in self.unfinished if not request.finished}
        self.scheduler.restart(list(self.unfinished))
        for request in list(self.unfinished):
            if len(request.answer) != len(request.completion.token_ids):
                self.end(request, "error", error or Error("interrupted while receiving a token"))
        for request in failed:
            self.end(request, "error", error)
