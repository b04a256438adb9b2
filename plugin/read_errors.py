"""Saying which file is at fault when OpenVINO cannot read a model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openvino as ov
from openvino import frontend

from pagedcl.errors import Error, ModelError

_READ_ERRORS = (
    RuntimeError,
    ValueError,
    frontend.GeneralFailure,
    frontend.InitializationFailure,
    frontend.NotImplementedFailure,
    frontend.OpConversionFailure,
    frontend.OpValidationFailure,
)


@contextmanager
def explaining_read_errors(model: Any, weights: Any = None) -> Iterator[None]:
    """Goes around `ov.Core.read_model(model, weights)`."""
    try:
        yield
    except Error:  # a patched ov.Core has explained it already
        raise
    except _READ_ERRORS as error:
        raise ModelError(_explain(model, weights, error)) from error


def _explain(model: Any, weights: Any, error: Exception) -> str:
    # OpenVINO's message is a trail of source locations, which ends with the cause.
    lines = [line for line in str(error).splitlines() if line.strip() and "Exception from" not in line]
    cause = " ".join(line.strip() for line in lines if not line.startswith("Check '")) or str(error)
    if not isinstance(model, str | os.PathLike):
        return f"the model cannot be read: {cause}"
    path = Path(model)
    if not os.path.exists(path):  # noqa: PTH110 - unlike Path's, this takes a name that is too long
        return f"there is no model file {path}"
    if path.is_dir():
        return f"{path} is a folder; name the model in it, such as {path / 'openvino_model.xml'}"
    if path.suffix == ".xml" and "bin file" in cause and not isinstance(weights, ov.Tensor):
        data = Path(weights) if weights else path.with_suffix(".bin")
        state = (
            f"is truncated or belongs to another model ({data.stat().st_size:,} bytes)"
            if data.exists()
            else "is missing"
        )
        return f"the weights file {data} {state}"
    return f"{path} is damaged, or is not a model that OpenVINO reads: {cause}"
