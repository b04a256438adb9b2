"""The one run that an infer request may have in progress, in the caller's thread or in the background."""

import concurrent.futures
import threading
import time
from collections.abc import Callable

from pagedcl.errors import InputError

_BUSY = "the infer request is busy: wait for it first"


class Runs:
    """A run lasts from `begin` to `end`. Its callback comes after that, and so may begin the next."""

    def __init__(self) -> None:
        self._busy = threading.Lock()
        self._submitting = threading.Lock()
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "pagedcl-request")
        self._worker_thread: threading.Thread | None = None
        self._pending: concurrent.futures.Future[None] | None = None

    def require_idle(self) -> None:
        if self._busy.locked():
            raise InputError(_BUSY)

    def begin(self) -> None:
        if not self._busy.acquire(blocking=False):
            raise InputError(_BUSY)

    def end(self) -> None:
        self._busy.release()

    def submit(self, work: Callable[[], None]) -> None:
        """Do the rest of the run, which must call `end`, in the background."""

        def on_worker() -> None:
            self._worker_thread = threading.current_thread()
            work()

        with self._submitting:  # or the callback could start another run before this one is recorded
            self._pending = self._worker.submit(on_worker)

    def cancel(self) -> None:
        if self._pending and not self._pending.cancelled() and self._pending.cancel():
            self._pending = None
            self.end()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the background work ended in time. Raises what it raised."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while (pending := self._pending) and threading.current_thread() is not self._worker_thread:
            timeout = None if deadline is None else max(0, deadline - time.monotonic())
            if not concurrent.futures.wait([pending], timeout).done:
                return False
            if self._pending is pending:  # otherwise the callback has started another run
                self._pending = None
            pending.result()
        return True
