"""The counterpart of ov.VariableState."""

from typing import TYPE_CHECKING

import numpy as np
import openvino as ov

from pagedcl.api.ports import as_array, blank_tensor, check_shape
from pagedcl.lowering.elements import tensor_of
from pagedcl.transformations.evaluate import NUMPY_TYPES

if TYPE_CHECKING:
    from pagedcl.api.infer_request import InferRequest


class VariableState:
    """A variable of one request. Reading `state` gives a copy."""

    def __init__(self, request: "InferRequest", name: str) -> None:
        self.name = name
        self._request = request
        self._compiled = request.get_compiled_model()
        self._info = self._compiled.variables[name]

    @property
    def state(self) -> ov.Tensor:
        with self._compiled.lock:
            value = self._request.idle_session().get_state(self.name)
        if value is None:
            return blank_tensor(self._info.data_type, self._info.data_shape)
        return tensor_of(value.astype(NUMPY_TYPES[self._info.data_type.get_type_name()], copy=False))

    @state.setter
    def state(self, value: ov.Tensor | np.ndarray) -> None:
        array = as_array(f"the state {self.name!r}", value, self._info.data_type, copy=True)
        check_shape(f"the state {self.name!r}", array.shape, self._info.data_shape)
        with self._compiled.lock:
            self._request.idle_session().set_state(self.name, array)

    def reset(self) -> None:
        with self._compiled.lock:
            self._request.idle_session().set_state(self.name, None)
