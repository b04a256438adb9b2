"""The thread that steps an `LLM`, so that the event loop never waits for the device."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

from pagedcl.engine import LLM, Completion, Prepared, Request
from pagedcl.errors import Error
from pagedcl.server.errors import ApiError, queue_full, unexpected
from pagedcl.server.limits import Limits

_SECONDS_FOR_A_LAST_STEP = 3


@dataclass(eq=False)
class Job:
    """The sequences of one HTTP request: `n` samples of each prompt."""

    prompts: list[Prepared]
    options: dict[str, Any]
    n: int
    loop: asyncio.AbstractEventLoop = field(init=False)
    requests: list[Request] = field(default_factory=list)  # only the worker's thread touches these
    _arrivals: asyncio.Queue[tuple[int, Completion] | Exception] = field(default_factory=asyncio.Queue)

    @property
    def size(self) -> int:
        return len(self.prompts) * self.n

    @property
    def tokens(self) -> int:
        """Of the prompts, counted for each sample."""
        return sum(len(prompt.tokens) for prompt in self.prompts) * self.n

    def send(self, arrival: tuple[int, Completion] | Exception) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
            self.loop.call_soon_threadsafe(self._arrivals.put_nowait, arrival)

    async def deltas(self) -> AsyncIterator[tuple[int, Completion]]:
        """Each delta with the number of its sequence, until all have finished."""
        unfinished = self.size
        while unfinished:
            if not self._arrivals.empty():
                await asyncio.sleep(0)  # or a backlog would keep the loop from all other clients
            if isinstance(arrival := await self._arrivals.get(), Exception):
                raise arrival
            unfinished -= arrival[1].finish_reason is not None
            yield arrival


class Worker:
    def __init__(self, llm: LLM, limits: Limits) -> None:
        self._llm, self._limits = llm, limits
        self._jobs: set[Job] = set()  # started and not closed
        self._sequences = self._tokens = 0  # in those jobs
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="pagedcl-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive() and self._llm.failure is None

    def start(self, job: Job) -> None:
        sequences, tokens = self._sequences + job.size, self._tokens + job.tokens
        if sequences > self._limits.max_queue or tokens > self._limits.max_queue_tokens:
            raise queue_full()
        self._sequences, self._tokens = sequences, tokens
        job.loop = asyncio.get_running_loop()
        self._jobs.add(job)
        self._commands.put(partial(self._submit, job))

    def close(self, job: Job) -> None:
        """Cancel whatever is left of a job that was started."""
        self._sequences -= job.size
        self._tokens -= job.tokens
        self._jobs.remove(job)
        self._commands.put(partial(self._cancel, job))

    def fail_all(self, status: int, message: str) -> None:
        for job in self._jobs.copy():
            job.send(ApiError(status, message))

    def stop(self) -> None:
        self._commands.put(partial(setattr, self, "_stopping", True))
        self._thread.join(_SECONDS_FOR_A_LAST_STEP)

    def _work(self) -> None:
        busy = False
        while not self._stopping:
            try:
                # Only the commands that are here now, so that a flood of them cannot hold up the steps.
                for _ in range(self._commands.qsize() or not busy):
                    self._commands.get()()
                busy = not self._stopping and self._llm.step()
            except BaseException as error:  # a native library's panic is no Exception
                self.fail_all(500, str(unexpected(error)))  # nothing says whose it was
                busy = False

    def _submit(self, job: Job) -> None:
        def send(first_choice: int, delta: Completion) -> None:
            job.send(delta.error or (first_choice + delta.sample, delta))

        try:
            for index, prompt in enumerate(job.prompts):
                job.requests += self._llm.submit(prompt, partial(send, index * job.n), **job.options)
        except BaseException as error:
            job.send(error if isinstance(error, Error) else unexpected(error))

    def _cancel(self, job: Job) -> None:
        while job.requests:  # the last first, so that no sample takes over from one that is cancelled
            self._llm.cancel(job.requests.pop())
