"""How threads, listeners and finalizers take turns at one pipeline without harming each other's requests."""

import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from pagedcl.engine.pipeline import Pipeline
from pagedcl.engine.request import Request
from pagedcl.errors import Error, InputError

_log = logging.getLogger("pagedcl")


class Access:
    """The garbage collector can close a stream in mid-step. Its requests then end when the step has."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._lock = threading.RLock()
        self._turnstile = threading.Lock()  # held by the thread that is next
        self._callers: set[int] = set()  # the threads that have their turn, or wait for it
        self._is_changing = False
        self._cancelled: deque[Request] = deque()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """The pipeline is the caller's. Listeners are called afterwards, so they may submit or cancel."""
        with self._turn():
            if self._is_changing:
                raise InputError("a finalizer or signal handler that interrupts a step can only cancel")
            self._end_cancelled()
            with self._marked():
                yield
            self._end_cancelled()
            self._notify()

    def cancel(self, request: Request) -> None:
        self._cancelled.append(request)
        with self._turn():
            if not self._is_changing:
                self._end_cancelled()
                self._notify()

    def abandon(self, requests: Iterable[Request]) -> None:
        """Cancel without waiting for a turn: a finalizer's thread may hold a lock that the step needs."""
        self._cancelled.extend(request for request in requests if not request.finished)
        if self._cancelled and self._lock.acquire(blocking=False):
            try:
                if not self._is_changing:
                    self._end_cancelled()
            finally:
                self._lock.release()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Without the turnstile, a thread that steps in a loop would take the lock again and again."""
        thread = threading.get_ident()
        is_outermost = thread not in self._callers
        try:
            self._callers.add(thread)
            with self._turnstile if is_outermost else nullcontext():
                self._lock.acquire()
            yield
        finally:
            with suppress(RuntimeError):  # Ctrl-C came before the lock did
                self._lock.release()
            if is_outermost:
                self._callers.discard(thread)

    @contextmanager
    def _marked(self) -> Iterator[None]:
        try:
            self._is_changing = True
            yield
        finally:
            self._is_changing = False

    def _end_cancelled(self) -> None:
        while self._cancelled:
            with self._marked():
                if (request := self._cancelled.popleft()) in self._pipeline.unfinished:
                    self._pipeline.end(request, "cancelled")

    def _notify(self) -> None:
        while self._pipeline.outbox:
            request, delta = self._pipeline.outbox.popleft()
            try:
                if request.listener:
                    request.listener(delta)
            except Exception as cause:  # whoever is stepping may be another caller
                _log.exception("a listener failed, which ends its request")
                error = Error(f"the request's listener failed: {cause!r}")
                error.__cause__, request.listener = cause, None
                with self._marked():
                    self._pipeline.end(request, "error", error)
