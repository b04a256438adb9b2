"""Giving OCL to programs that make their own ov.Core."""

from functools import cached_property
from types import FunctionType
from typing import Any

import openvino as ov

from pagedcl.api.compiled_model import CompiledModel
from pagedcl.api.core import Core
from pagedcl.api.infer_queue import AsyncInferQueue

_new_stock_queue = ov.AsyncInferQueue.__new__


def patch_openvino() -> None:
    """From now on ov.Core, ov.compile_model and ov.AsyncInferQueue know "OCL". A second call does nothing.

    The classes change in place, since libraries import their names, and make cores, as they are imported.
    """
    for name, member in list(vars(Core).items()):
        if isinstance(member, FunctionType | property | cached_property):
            setattr(ov.Core, name, member)
    ov.AsyncInferQueue.__new__ = staticmethod(_new_queue)


def _new_queue(cls: type, *arguments: Any, **options: Any) -> Any:
    model = arguments[0] if arguments else options.get("model")
    if cls is ov.AsyncInferQueue and isinstance(model, CompiledModel):
        return AsyncInferQueue(*arguments, **options)
    return _new_stock_queue(cls)
