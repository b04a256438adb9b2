"""Running a model as it is written: any graph, with its variables as whole tensors on the device."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from pagedcl.api.session import ReserveOutputs
from pagedcl.cl_kernels.arrays import check_range
from pagedcl.lowering.elements import as_stored
from pagedcl.lowering.lengths import Length
from pagedcl.lowering.nodes import Value
from pagedcl.lowering.tensors import View
from pagedcl.lowering.trace import download
from pagedcl.runtime.arena import Slot
from pagedcl.runtime.executable import Executable, Program, Timings, check_lookups
from pagedcl.transformations.evaluate import NUMPY_TYPES
from pagedcl.transformations.graph import port_name

_MOST_PROGRAMS = 16


class DenseModel:
    """What the requests of one model share: the programs for the shapes that it has seen lately."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        graph = executable.graph
        self.names = [port_name(port) for port in executable.model.inputs]
        self.table_sizes = graph.table_sizes()
        self.variables = {
            n.attributes["variable_id"]: n.outputs[0] for n in graph.nodes if n.type == "ReadValue"
        }
        # The inputs that pick rows of a variable, as beam_idx does.
        self.beams = {
            graph.inputs.index(node.inputs[1]): source.attributes["variable_id"]
            for node in graph.nodes
            if node.type == "Gather" and node.inputs[1] in graph.inputs
            if (source := graph.producers.get(node.inputs[0])) and source.type == "ReadValue"
            if (axis := node.inputs[2].known) and axis.numbers() == [0]
        }
        self.programs: OrderedDict[tuple, tuple[dict[int, View], Program]] = OrderedDict()
        self.slots: set[Slot] = set()  # those of the last run, kept for the next even if its shapes differ

    def new_session(self) -> "DenseSession":
        return DenseSession(self)

    def release_memory(self) -> None:
        self.programs.clear()
        self.slots = set()


class DenseSession:
    """A model with variables is traced at every run, since their shapes and buffers change."""

    def __init__(self, model: DenseModel) -> None:
        self._model = model
        self._device = model.executable.device
        self._state: dict[str, View] = {}

    def run(
        self, inputs: Sequence[np.ndarray], timings: Timings | None, reserve: ReserveOutputs
    ) -> list[np.ndarray]:
        model, executable = self._model, self._model.executable
        for position, rows in model.table_sizes.items():
            check_lookups(inputs[position], model.names[position], rows)
        for position, variable in model.beams.items():
            if variable in self._state and self._state[variable].size:
                check_range(inputs[position], model.names[position], 0, int(self._state[variable].shape[0]))

        shapes = tuple(array.shape for array in inputs)
        if shapes in model.programs:
            model.programs.move_to_end(shapes)
            views, program = model.programs[shapes]
            for position, view in views.items():
                self._write(view, inputs[position])
        else:
            views = dict(enumerate(map(self._upload, executable.graph.inputs, inputs)))
            program = executable.bind(views, self._state, timings=timings)
            if program.replayable:
                model.programs[shapes] = views, program
            if len(model.programs) > _MOST_PROGRAMS:
                model.programs.popitem(last=False)
        model.slots = program.slots
        executable.run(program, timings)
        outputs = [download(self._device, view) for view in program.outputs]
        reserve([output.shape for output in outputs])
        self._state |= program.new_state
        return outputs

    def get_state(self, name: str) -> np.ndarray | None:
        return download(self._device, self._state[name]) if name in self._state else None

    def set_state(self, name: str, value: np.ndarray | None) -> None:
        if value is None or name not in self._model.variables:
            self._state.pop(name, None)
        else:
            variable = self._model.variables[name]
            element = self._model.executable.precision if variable.narrow else None
            self._state[name] = self._upload(variable, value, element)

    def reset(self) -> None:
        self._state = {}

    def _upload(self, value: Value, array: np.ndarray, element: str | None = None) -> View:
        view = View.empty(value.settle([Length(size) for size in array.shape]), value.dtype, element)
        view.storage.buffer = self._device.allocate(view.storage.nbytes, "an input")
        self._write(view, array)
        return view

    def _write(self, view: View, array: np.ndarray) -> None:
        self._device.write(
            view.storage.buffer, as_stored(array).astype(NUMPY_TYPES[view.storage.element], copy=False)
        )
