"""The counterpart of ov.AsyncInferQueue."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openvino as ov

from pagedcl.api.compiled_model import CompiledModel
from pagedcl.api.infer_request import InferRequest
from pagedcl.errors import InputError


class AsyncInferQueue:
    """A pool of requests. One is idle again once its callback has returned.

    An error of a run or of a callback is raised once, by the next call that waits or takes a request.
    """

    __class__ = property(lambda self: ov.AsyncInferQueue)  # for `isinstance`

    def __init__(self, model: CompiledModel, jobs: int = 0) -> None:
        if jobs < 0:
            raise InputError(f"jobs must be 0 or more, not {jobs}")
        jobs = jobs or model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self._requests = [model.create_infer_request() for _ in range(jobs)]
        self.userdata: list[Any] = [None] * jobs
        self._callback: Callable[[InferRequest, Any], None] | None = None
        self._idle = deque(range(jobs))
        self._errors: deque[BaseException] = deque()
        self._changed = threading.Condition()
        self._finishers = ThreadPoolExecutor(jobs, "pagedcl-queue")

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[InferRequest]:
        return iter(self._requests)

    def __getitem__(self, i: int) -> InferRequest:
        return self._requests[i]

    def set_callback(self, callback: Callable[[InferRequest, Any], None]) -> None:
        self._callback = callback

    def is_ready(self) -> bool:
        with self._changed:
            self._raise_error()
            return bool(self._idle)

    def get_idle_request_id(self) -> int:
        """The request that `start_async` takes next. Waits until there is one."""
        with self._changed:
            self._changed.wait_for(lambda: self._idle)
            self._raise_error()
            return self._idle[0]

    def start_async(self, inputs: Any = None, userdata: Any = None, share_inputs: bool = False) -> None:
        with self._changed:
            index = self.get_idle_request_id()
            self._requests[index].start_async(inputs, userdata, share_inputs)
            self.userdata[index] = userdata
            self._finishers.submit(self._finish, self._idle.popleft())

    def wait_all(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._idle) == len(self._requests))
            self._raise_error()

    def _finish(self, index: int) -> None:
        try:
            self._requests[index].wait()
            if self._callback:
                self._callback(self._requests[index], self.userdata[index])
        except BaseException as error:
            self._errors.append(error)
        with self._changed:
            self._idle.append(index)
            self._changed.notify_all()

    def _raise_error(self) -> None:
        if self._errors:
            raise self._errors.popleft()
