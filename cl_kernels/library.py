"""The attention library as `pagedcl` offers it: a `device` may be a name, or be left out.

Choosing a device runs these very kernels to check its back end, so they take only one that is open.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from pagedcl.cl_kernels import attention
from pagedcl.cl_kernels.selection import get_device

Result = TypeVar("Result")


def _opening_device(function: Callable[..., Result]) -> Callable[..., Result]:
    signature = inspect.signature(function)

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Result:
        given = signature.bind_partial(*arguments, **options)
        given.arguments["device"] = get_device(given.arguments.get("device"))
        return function(*given.args, **given.kwargs)

    return call


class PagedAttention(attention.PagedAttention):
    __init__ = _opening_device(attention.PagedAttention.__init__)


class BlockTable(attention.BlockTable):
    __init__ = _opening_device(attention.BlockTable.__init__)


sdpa = _opening_device(attention.sdpa)
merge_states = _opening_device(attention.merge_states)
