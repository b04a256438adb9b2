"""Freeing the ops that are written in Python, and with them the weights that feed them.

OpenVINO's node holds its Python object, which holds the node, and the garbage collector cannot see that
cycle. So the node gets a `Handle` to hold instead, which lets go once no other node reads the op.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import openvino as ov

_ownerless: deque["Handle"] = deque()  # their model has been dropped, but something still held their op


class Handle:
    op: ov.Op | None

    @staticmethod
    def of(op: ov.Op) -> "Handle":
        handle = _handle_class(type(op).__name__)()
        handle.op = op
        return handle

    def free_if_unused(self) -> bool:
        """Whether the op is gone."""
        if self.op is not None and not any(output.get_target_inputs() for output in self.op.outputs()):
            remaining, self.op = weakref.ref(self.op), None
            self.op = remaining()  # a program may hold it too
        return self.op is None


class FreeableOp(ov.Op):
    def __init__(self) -> None:
        self.handle = Handle.of(self)
        super().__init__(self.handle)

    def free(self) -> None:
        """Now, whoever reads it."""
        self.set_arguments([])
        self.handle.op = None


def own_ops(model: ov.Model) -> ov.Model:
    """Makes the model's ops go when it does. Returns the model."""
    owner = getattr(model, "_pagedcl_ops", None) or _Owner()
    owner.handles |= dict.fromkeys(op.handle for op in model.get_ordered_ops() if isinstance(op, FreeableOp))
    with suppress(AttributeError):  # OpenVINO's bare models take none; theirs go with a later model
        model._pagedcl_ops = owner
    return model


@contextmanager
def owning_ops(model: ov.Model) -> Iterator[None]:
    """Goes around changes to a model, so that it owns both the ops that they replace and the new ones."""
    own_ops(model)
    try:
        yield
    finally:
        own_ops(model)


def release(model: ov.Model) -> None:
    """Frees a model's ops now. The model is unusable afterwards."""
    for node in model.get_ops():
        if isinstance(node, FreeableOp):
            node.free()


class _Owner:
    """An attribute of an `ov.Model`, which Python deletes just after the graph."""

    def __init__(self) -> None:
        self.handles: dict[Handle, None] = {}

    def __del__(self) -> None:
        _ownerless.extend(reversed(self.handles))  # readers first, since freeing one may free what it read
        while _free_unused():
            pass


def _free_unused() -> bool:
    """Whether any op went."""
    any_freed = False
    with suppress(IndexError):  # another model's owner is at work too
        for _ in range(len(_ownerless)):
            if (handle := _ownerless.popleft()).free_if_unused():
                any_freed = True
            else:
                _ownerless.append(handle)
    return any_freed


@cache
def _handle_class(name: str) -> type[Handle]:
    """OpenVINO names a node's type after the class of the object that it holds."""
    return type(name, (Handle,), {})
