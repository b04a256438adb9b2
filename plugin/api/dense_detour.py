"""Running one step of a paged model as it is written, for inputs that pages cannot represent."""

from collections.abc import Sequence

import numpy as np
import openvino as ov

from pagedcl.api.dense_session import DenseModel
from pagedcl.api.session import ReserveOutputs, Session
from pagedcl.api.weights_watch import WeightsWatch
from pagedcl.cl_kernels.device import Device
from pagedcl.config import Config
from pagedcl.errors import InputError, ModelError
from pagedcl.runtime.executable import Executable, Timings


class DenseDetour:
    """It has its own copy of the weights, so it is loaded only when a step needs it.

    The state goes there and back through the host. So a prompt may take the detour, and the tokens after
    it be paged.
    """

    def __init__(self, original: ov.Model, device: Device, config: Config) -> None:
        self._original, self._device, self._config = original.clone(), device, config
        self._weights = WeightsWatch(self._original)
        self._model: DenseModel | None = None

    def run(
        self,
        paged: Session,
        inputs: Sequence[np.ndarray],
        timings: Timings | None,
        reserve: ReserveOutputs,
        refusal: InputError,
    ) -> list[np.ndarray]:
        if self._model is None:
            try:
                self._model = self._load()
            except ModelError as error:
                raise InputError(
                    f"{refusal.args[0]}, so it must run as it is written, but {error}"
                ) from error
        dense, names = self._model.new_session(), list(self._model.variables)
        for name in names:
            dense.set_state(name, paged.get_state(name))
        outputs = dense.run(inputs, timings, reserve)
        state = {name: dense.get_state(name) for name in names}
        paged.reset()
        for name, value in state.items():
            paged.set_state(name, value)
        return outputs

    def release_memory(self) -> None:
        self._model = None

    def _load(self) -> DenseModel:
        self._require_same_weights()
        executable = Executable(self._original.clone(), self._device, self._config)
        self._require_same_weights()
        return DenseModel(executable)

    def _require_same_weights(self) -> None:
        if what := self._weights.changed():
            raise ModelError(f"{what} has changed since the model was compiled: compile it again")
