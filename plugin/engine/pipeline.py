"""Running the scheduler's steps on the device, one ahead of reading their tokens.

A step is enqueued before the host knows what the step before it chose, so the device never waits for Python.
The sampler puts those tokens into the new step's input on the device.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from pagedcl.cl_kernels.sampling import Choices, Sampler
from pagedcl.engine.request import Completion, FinishReason, Listener, Request
from pagedcl.engine.scheduler import Chunk, Scheduler
from pagedcl.errors import DeviceError, Error, ModelError
from pagedcl.runtime.decoder import Batch, PagedDecoder


class _Launched(NamedTuple):
    requests: list[Request]  # one for each row of the choices
    choices: Choices


@dataclass
class Totals:
    steps: int = 0
    computed_tokens: int = 0  # that went through the model
    generated_tokens: int = 0


class Pipeline:
    """Not thread-safe: `LLM` holds a lock around it."""

    def __init__(self, decoder: PagedDecoder, scheduler: Scheduler, eos_token_ids: frozenset[int]) -> None:
        self.decoder, self.scheduler = decoder, scheduler
        self.unfinished: dict[Request, None] = {}  # in order of arrival
        self.totals = Totals()
        self.failure: DeviceError | None = None  # why the device can no longer be used
        self._eos_token_ids = eos_token_ids
        self._sampler = Sampler(decoder.device, decoder.vocabulary, scheduler.max_sequences)
        self._in_flight: _Launched | None = None
        self._outbox: deque[tuple[Listener, Completion]] = deque()

    def add(self, samples: list[Request]) -> None:
        """Queue the samples of one prompt."""
        if self.failure:
            raise self.failure
        if samples[0].options.max_new_tokens == 0:
            for request in samples:
                self.end(request, "length")
            return
        self.unfinished |= dict.fromkeys(samples)
        samples[0].followers = samples[1:]
        self.scheduler.waiting.append(samples[0])

    def add_fork(self, parent: Request, child: Request) -> None:
        self.unfinished[child] = None
        self.scheduler.add_fork(parent, child)

    def end(self, request: Request, reason: FinishReason, error: Error | None = None) -> None:
        if not request.finished:
            self._deliver(request, request.end(reason, error))

    def step(self) -> None:
        """Enqueue a step, then read the tokens of the one before."""
        self._guarded(self._launch)

    def drain(self) -> None:
        """Read the tokens of the step that is running."""
        self._guarded(lambda: None)

    def notify(self) -> None:
        """Call the listeners. This comes after a step, so that they are free to fail, submit or cancel."""
        while self._outbox:
            listener, piece = self._outbox.popleft()
            listener(piece)

    def _guarded(self, launch: Callable[[], _Launched | None]) -> None:
        try:
            previous, self._in_flight = self._in_flight, launch()
            if previous:
                self._collect(previous)
            for row, request in enumerate(self._in_flight.requests if self._in_flight else ()):
                request.unread_row = row
        except Exception as error:  # the running requests could well cause it again
            self._recover(self._explained(error))
        except BaseException:  # Ctrl-C, at any line above
            self._recover(None)
            raise

    def _launch(self) -> _Launched | None:
        chunks, copies = self.scheduler.schedule()
        for source, pairs in groupby(copies, key=lambda pair: pair[0]):  # a source may be a later target
            targets = [target for _, target in pairs]
            self.decoder.copy_blocks([source] * len(targets), targets)
        if not chunks:
            return None
        batch = _batch(chunks)
        tokens = len(batch.token_ids)
        awaits_tokens = any(end > len(request.tokens) for request, _, end in chunks)
        logits = self.decoder.step(
            batch, partial(self._sampler.feed, count=tokens) if awaits_tokens else None
        )
        self.totals.steps += 1
        self.totals.computed_tokens += tokens

        requests = [request for request, _, end in chunks if end == request.length]
        rules, seen, entries = [], [], 0
        for request in requests:
            rule = request.rule()
            if request.options.penalizes:
                rule, penalized = request.penalized(rule, entries)
                seen.append(penalized)
                entries = rule.seen_end
            rules.append(rule)
        for chunk in chunks:
            self.scheduler.computed(chunk.request)
        if not requests:
            self.decoder.device.queue.finish()  # or a long prompt would queue more work than Ctrl-C can stop
            return None
        return _Launched(
            requests, self._sampler.sample(logits, rules, np.concatenate(seen) if seen else None)
        )

    def _collect(self, launched: _Launched) -> None:
        for request, choice in zip(launched.requests, launched.choices.wait(), strict=True):
            request.unread_row = None
            if request.finished:  # it was cancelled, or ended while this step was on its way
                continue
            if math.isfinite(choice["score"]):
                self.totals.generated_tokens += 1
                self._deliver(request, request.accept(choice, self._eos_token_ids))
            else:
                advice = "its weights may be damaged, or it may need INFERENCE_PRECISION_HINT f32"
                self.end(request, "error", ModelError(f"the model's logits are not finite: {advice}"))

    def _deliver(self, request: Request, piece: Completion) -> None:
        if request.finished:
            self.scheduler.remove(request)
            self.unfinished.pop(request, None)
        if request.listener:
            self._outbox.append((request.listener, piece))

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
            if len(request.tokens) != request.completion.prompt_tokens + len(request.completion.token_ids):
                self.end(request, "error", error or Error("interrupted while receiving a token"))
        for request in failed:
            self.end(request, "error", error)


def _batch(chunks: list[Chunk]) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    block_indices: list[int] = []
    token_begins, block_begins, logit_rows = [0], [0], []
    for request, start, end in chunks:
        token_ids += request.tokens[start:end]
        if end == request.length:
            if request.unread_row is not None:
                token_ids.append(-1 - request.unread_row)
            logit_rows.append(len(token_ids) - 1)
        positions += range(start, end)
        block_indices += request.blocks.blocks
        token_begins.append(len(token_ids))
        block_begins.append(len(block_indices))
    past_lens = [chunk.start for chunk in chunks]
    return Batch(token_ids, positions, past_lens, token_begins, block_indices, block_begins, logit_rows)
