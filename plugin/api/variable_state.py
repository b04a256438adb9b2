"""The counterpart of ov.VariableState."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import openvino as ov
from openvino.op.util import VariableInfo

from pagedcl.api.ports import as_array, blank_tensor, check_shape
from pagedcl.api.session import Session
from pagedcl.lowering.elements import tensor_of
from pagedcl.transformations.evaluate import NUMPY_TYPES


class VariableState:
    """A variable of one request. Reading `state` gives a copy."""

    def __init__(
        self, info: VariableInfo, idle_session: Callable[[], AbstractContextManager[Session]]
    ) -> None:
        self.name = info.variable_id
        self._info = info
        self._idle_session = idle_session

    @property
    def state(self) -> ov.Tensor:
        with self._idle_session() as session:
            value = session.get_state(self.name)
        if value is None:
            return blank_tensor(self._info.data_type, self._info.data_shape)
        return tensor_of(value.astype(NUMPY_TYPES[self._info.data_type.get_type_name()], copy=False))

    @state.setter
    def state(self, value: ov.Tensor | np.ndarray) -> None:
        array = as_array(f"the state {self.name!r}", value, self._info.data_type, copy=True)
        check_shape(f"the state {self.name!r}", array.shape, self._info.data_shape)
        with self._idle_session() as session:
            session.set_state(self.name, array)

    def reset(self) -> None:
        with self._idle_session() as session:
            session.set_state(self.name, None)
