"""Running the scheduler's steps on the device, one ahead of reading their tokens.

A step is enqueued before the host knows what the step before it chose, so the device never waits for Python.
The sampler puts those tokens into the new step's input on the device.

Only steps with drafts are not run ahead. A draft continues the last token, and where the next step starts
depends on how much of it was right.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from pagedcl.cache.block_manager import Chunk
from pagedcl.cl_kernels.launch import Rows
from pagedcl.cl_kernels.sampling import Choices, Sampler, UnreadToken
from pagedcl.engine.drafts import Speculator
from pagedcl.engine.request import Completion, Drafts, FinishReason, LogProbabilities, Request
from pagedcl.engine.scheduler import Scheduler
from pagedcl.engine.steps import prepare_step
from pagedcl.errors import DeviceError, Error, ModelError
from pagedcl.runtime.decoder import PagedDecoder
from pagedcl.runtime.paged_runner import NOT_FINITE, Binding

# Positions in prompts, each with a row that scores the next token.
_Scored: TypeAlias = list[tuple[Request, int]]


class _Launched(NamedTuple):
    requests: list[Request]  # each has a row of the choices, and one more for each token of its draft
    drafts: Drafts
    scored: _Scored  # their rows come last
    choices: Choices


@dataclass
class Totals:
    steps: int = 0
    computed_tokens: int = 0  # that went through the model
    generated_tokens: int = 0
    drafted_tokens: int = 0  # that were verified
    accepted_tokens: int = 0  # of those


class Pipeline:
    """Not thread-safe: `Access` guards it."""

    def __init__(
        self,
        decoder: PagedDecoder,
        scheduler: Scheduler,
        speculator: Speculator,
        eos_token_ids: frozenset[int],
    ) -> None:
        self.decoder, self.scheduler, self.speculator = decoder, scheduler, speculator
        self.unfinished: dict[Request, None] = {}  # in order of arrival
        self.totals = Totals()
        self.failure: DeviceError | None = None  # why the device can no longer be used
        self._eos_token_ids = eos_token_ids
        self._sampler = Sampler(decoder.device, decoder.vocabulary, scheduler.max_rows)
        self._in_flight: _Launched | None = None
        self.outbox: deque[tuple[Request, Completion]] = deque()  # deltas that listeners have yet to hear

    def add(self, samples: list[Request]) -> None:
        """Queue the samples of one prompt."""
        if self.failure:
            raise self.failure
        if samples[0].options.max_new_tokens == 0 and samples[0].first_unscored is None:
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

    def warm_up(self) -> None:
        """Build, bind and try out all that a step can need."""
        if self.failure:
            raise self.failure
        self.drain()
        scheduler, models = self.scheduler, [(self.decoder, self._sampler), *self.speculator.models]
        with self.decoder.device.programs.building_in_parallel():
            for decoder, sampler in models:
                sampler.programs()
                rows = scheduler.max_rows if decoder is self.decoder else scheduler.max_sequences
                decoder.bind_all(scheduler.max_tokens, scheduler.max_sequences, rows)
        for decoder, sampler in models:
            decoder.rehearse()
            sampler.rehearse()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # the running requests could well cause it again
            self._recover(self._explained(error))
        except BaseException:  # Ctrl-C, at any line above
            self._recover(None)
            raise

    def _step(self) -> None:
        """Without drafts, the host waits only while the model runs. It samples knowing all earlier tokens."""
        scheduler = self.scheduler
        upcoming = scheduler.running[: scheduler.max_sequences]
        if self._in_flight and (self._in_flight.drafts or self.speculator.would_draft(upcoming)):
            self._collect()
        chunks = scheduler.schedule()
        sampled = [request for request, chunk in chunks.items() if chunk.end == request.length]
        scored = _to_score(chunks)
        drafts = {} if self._in_flight or scored else self._draft(chunks)
        logits = self._run(self._prepare(chunks, drafts, scored), chunks, drafts) if chunks else None
        self._collect()
        if logits:  # even with no rows: the next step waits for this, so Ctrl-C can stop a long prompt
            self._sample(logits, sampled, drafts, scored)

    def _draft(self, chunks: dict[Request, Chunk]) -> Drafts:
        """Add drafts to the chunks. Any part of a draft from its start would do as well."""
        drafts = {
            request: request.constraint.allowed(draft) if request.constraint else draft
            for request, draft in self.speculator.draft(chunks).items()
        }
        return drafts and self.scheduler.add_drafts(chunks, drafts)

    def _prepare(self, chunks: dict[Request, Chunk], drafts: Drafts, scored: _Scored) -> Binding:
        token_ids: list[int] = []
        logit_rows, unread, offsets = [], [], {}
        for request, chunk in chunks.items():
            offsets[request] = len(token_ids) - chunk.start
            token_ids += request.tokens(chunk.start, chunk.end)
            if chunk.end >= request.length:
                if request.unread_row is not None:
                    unread.append(UnreadToken(len(token_ids), request.unread_row))
                    token_ids.append(0)
                logit_rows.append(len(token_ids) - 1)
                for token in drafts.get(request, ()):
                    logit_rows.append(len(token_ids))
                    token_ids.append(token)
        logit_rows += [offsets[request] + position for request, position in scored]
        prepared = prepare_step(self.decoder, chunks, token_ids, logit_rows)
        if unread:
            self._sampler.feed(prepared.token_ids, unread)
        return prepared

    def _run(self, prepared: Binding, chunks: dict[Request, Chunk], drafts: Drafts) -> Rows:
        logits = self.decoder.run(prepared)
        self.totals.steps += 1
        self.totals.drafted_tokens += sum(map(len, drafts.values()))
        for request, chunk in chunks.items():
            if request not in drafts:
                self.scheduler.computed(request)
            self.totals.computed_tokens += chunk.end - chunk.start
        return logits

    def _sample(self, logits: Rows, requests: list[Request], drafts: Drafts, scored: _Scored) -> None:
        """Each row of a draft is sampled just as a plain step would, had the draft been right so far."""
        rows: list[tuple[Request, Sequence[int]]] = []  # each with the part of its draft that comes before
        for request in requests:
            request.unread_row = len(rows)
            rows.append((request, ()))
            if draft := drafts.get(request):
                rows += [(request, draft[: count + 1]) for count in range(len(draft))]
        params = [request.sampling_params(len(before)) for request, before in rows]
        params += [request.scoring_params(position) for request, position in scored]
        if constraints := [request.constraint for request in requests if request.constraint]:
            constraints[0].make_masks(constraints)
        adjustments = {
            row: each for row, (request, before) in enumerate(rows) if (each := request.adjustments(before))
        }
        self._in_flight = _Launched(
            requests, drafts, scored, self._sampler.sample(logits, params, adjustments)
        )

    def _collect(self) -> None:
        launched, self._in_flight = self._in_flight, None
        if not launched:
            return
        choices, first_row = launched.choices.wait(), 0
        tokens, scores = choices["token"].tolist(), choices["score"].tolist()
        if launched.scored:
            self._keep_scores(launched.scored, choices[-len(launched.scored) :])
        for request in launched.requests:
            request.unread_row, draft = None, launched.drafts.get(request, ())
            # A row counts if the row before it chose the token that it was given.
            for row, guess in enumerate((*draft, None), first_row):
                if request.finished:  # it was cancelled, or ended while this step was on its way
                    break
                if request.constraint and (error := request.constraint.error):
                    self.end(request, "error", error)
                    break
                if not math.isfinite(scores[row]):
                    self.end(request, "error", ModelError(NOT_FINITE))
                    break
                self.totals.generated_tokens += 1
                self._deliver(request, request.accept(tokens[row], choices, row, self._eos_token_ids))
                if tokens[row] != guess:
                    break
                self.totals.accepted_tokens += 1
            if draft and not request.finished:
                self.scheduler.verified(request)
            first_row += len(draft) + 1

    def _keep_scores(self, scored: _Scored, choices: np.ndarray) -> None:
        for (request, position), choice in zip(scored, choices, strict=True):
            if not math.isfinite(choice["score"]):
                for sample in [each for each in self.unfinished if each.scores is request.scores]:
                    self.end(sample, "error", ModelError(NOT_FINITE))
            elif request.scores and request.first_unscored == position:  # a preempted one may repeat some
                request.scores.append(LogProbabilities.of(choice, request.options.prompt_logprobs or 0))
        for request in list(self.unfinished):
            if request.options.max_new_tokens == 0 and request.first_unscored is None:
                self.end(request, "length")

    def _deliver(self, request: Request, delta: Completion) -> None:
        if request.finished:
            self.scheduler.remove(request)
            self.speculator.forget(request)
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
        self.speculator.restart()
        for request in list(self.unfinished):
            if len(request.answer) != len(request.completion.token_ids):
                self.end(request, "error", error or Error("interrupted while receiving a token"))
        for request in failed:
            self.end(request, "error", error)


def _to_score(chunks: dict[Request, Chunk]) -> _Scored:
    return [
        (request, position)
        for request, chunk in chunks.items()
        if (first := request.first_unscored) is not None
        for position in range(max(first, chunk.start), min(chunk.end, len(request.prompt) - 1))
    ]
