"""The thread that steps an `LLM`, so that the event loop never waits for the device."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

from pagedcl.engine import LLM, Completion, Request
from pagedcl.errors import Error


@dataclass
class Job:
    """The sequences of one HTTP request: `n` samples of each prompt."""

    prompts: list[list[int]]
    options: dict[str, Any]
    n: int
    arrivals: asyncio.Queue[tuple[int, Completion]] = field(default_factory=asyncio.Queue)
    requests: list[Request] = field(default_factory=list)  # only the worker's thread touches these

    @property
    def size(self) -> int:
        return len(self.prompts) * self.n

    async def pieces(self) -> AsyncIterator[tuple[int, Completion]]:
        """Each piece with the number of its sequence, until all have finished."""
        unfinished = self.size
        while unfinished:
            choice, piece = await self.arrivals.get()
            if piece.error:
                raise piece.error
            unfinished -= piece.finish_reason is not None
            yield choice, piece


class Worker:
    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.load = 0  # sequences in jobs that have been started and not closed
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="pagedcl-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive() and self.llm.failure is None

    def start(self, job: Job) -> None:
        self.load += job.size
        self._commands.put(partial(self._submit, job, asyncio.get_running_loop()))

    def close(self, job: Job) -> None:
        """Cancel whatever is left of a job that was started."""
        self.load -= job.size
        self._commands.put(partial(self._cancel, job))

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _work(self) -> None:
        busy = False
        while True:
            if busy and self._commands.empty():
                busy = self.llm.step()
            elif command := self._commands.get():
                command()
                busy = True
            else:
                return

    def _submit(self, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        def send(first_choice: int, piece: Completion) -> None:
            loop.call_soon_threadsafe(job.arrivals.put_nowait, (first_choice + piece.sample, piece))

        try:
            for index, prompt in enumerate(job.prompts):
                job.requests += self.llm.submit(prompt, partial(send, index * job.n), **job.options)
        except Error as error:
            send(0, Completion(finish_reason="error", error=error))

    def _cancel(self, job: Job) -> None:
        for request in job.requests:
            self.llm.cancel(request)
