"""A stand-in for OpenVINO's GPU plugin, which accepts no CPU device, that calls custom layers as it does.

It knows nothing of our ops: sources, defines, arguments and work sizes all come from the XML. Shapes come
from the op's own inference. OpenVINO's reference implementations run the other nodes.
"""

import re
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import openvino as ov
import pyopencl as cl
from openvino.utils.data_helpers import OVDict

from pagedcl.cl_kernels.device import Source
from pagedcl.transformations.evaluate import evaluator
from pagedcl.transformations.graph import port_name, shape_of

C_TYPES = {"uint8": "uchar", "int32": "int", "int64": "long", "float16": "half", "float32": "float"}
# The plugin's headers come before every custom kernel, and define these names.
HEADERS = "#define CEIL_DIV(a, b) theirs\n#define MIN(a, b) theirs\n#define MAX(a, b) theirs\n"


def read_layers(path):
    return {layer.get("name"): layer for layer in ElementTree.fromstring(f"<a>{path.read_text('utf-8')}</a>")}


def work_sizes(formulas, shape):
    assert re.fullmatch(r"[BFYX\d+\-*/%(),]+", formulas)
    return eval(formulas.replace("/", "//") + ",", dict(zip("BFYX", shape, strict=True)))


def int_array(values):
    return f"(int []){{ {','.join(map(str, values))},  }} "


def port_defines(port, shape, dtype, padding):
    shape = (*shape, 1, 1, 1)[:4]
    padded = np.add(shape, padding)
    return {
        f"{port}_DIMS": int_array(shape),
        f"{port}_TYPE": C_TYPES[np.dtype(dtype).name],
        f"{port}_FORMAT_BFYX": "",
        f"{port}_LOWER_PADDING": int_array(padding),
        f"{port}_UPPER_PADDING": int_array([0] * 4),
        f"{port}_PITCHES": int_array([padded[axis + 1 :].prod() for axis in range(4)]),
    }


class RemoteTensor:
    def __init__(self, device, element_type, shape):
        self.device, self.shape, self.dtype = device, tuple(shape), element_type.to_dtype()
        self.buffer = device.allocate(element_type.size * int(np.prod(self.shape)))

    def get_shape(self):
        return ov.Shape(self.shape)

    def copy_from(self, tensor):
        self.device.write(self.buffer, tensor.data)

    def copy_to(self, tensor):
        tensor.data[:] = np.asarray(self)

    def __array__(self, dtype=None, copy=None):
        return self.device.download(self.buffer, self.shape, self.dtype)


class GpuPlugin:
    """The core, the compiled model, its context and its request, all in one.

    `views` makes the first input of each op a view into a larger tensor, as after a Split that the plugin
    has optimised away. `copies_inputs` is a plugin on which writing to an input has no lasting effect.
    """

    def __init__(self, device, views=False, copies_inputs=False):
        self.device, self.views, self.copies_inputs = device, views, copies_inputs
        self.programs, self.profiling_info, self._bound = set(), [], {}

    def compile_model(self, model, device_name, config):
        self._model, self._file = model, Path(config["CONFIG_FILE"])
        self._layers = read_layers(self._file)
        for node in model.get_ops():  # before it knows the shapes, it takes -1 for a dynamic axis
            if (layer := self._layers.get(node.get_type_name())) is not None:
                work_sizes(layer.find("WorkSizes").get("global"), shape_of(node.output(0)))
        # The plugin would convert any other float, and a kernel would then misread it, or write to a copy.
        floats = {
            port.get_element_type().get_type_name()
            for node in model.get_ops()
            for port in (*node.input_values(), *node.outputs())
            if node.get_type_name() in self._layers and port.get_element_type().is_real()
        }
        assert floats == {config["INFERENCE_PRECISION_HINT"]}
        return self

    def create_infer_request(self):
        return self

    def get_default_context(self, device_name):
        return self

    def create_tensor(self, element_type, shape, properties):
        return RemoteTensor(self.device, element_type, shape)

    def set_tensor(self, name, tensor):
        self._bound[name] = tensor

    def infer(self, inputs):
        self.profiling_info, values = [], {}
        for node in self._model.get_ordered_ops():
            kind, arguments = node.get_type_name(), [values[source] for source in node.input_values()]
            if kind == "Parameter":
                name = port_name(node)
                results = [self._bound.get(name) or np.asarray(inputs[name], node.element_type.to_dtype())]
            elif kind in self._layers:
                results = [self._launch(node, self._layers[kind], arguments)]
            else:
                results = arguments if kind == "Result" else evaluator(node)(*arguments)
            values.update(zip(node.outputs(), results, strict=True))
        return OVDict({port: values[port] for port in self._model.outputs})

    def _launch(self, node, layer, arguments):
        ports = zip(node.input_values(), arguments, strict=True)
        fresh = [ov.op.Parameter(port.element_type, ov.Shape(value.shape)).output(0) for port, value in ports]
        shape = tuple(node.clone_with_new_inputs(fresh).get_output_shape(0))
        dtype = node.get_output_element_type(0).to_dtype()
        garbage = np.full(shape, -1, f"i{dtype.itemsize}").view(dtype)  # NaN, as floats

        defines, buffers = {"NUM_INPUTS": len(arguments)}, {}
        for port, value in [
            *((f"INPUT{i}", value) for i, value in enumerate(arguments)),
            ("OUTPUT0", garbage),
        ]:
            is_view = self.views and port == "INPUT0" and len(value.shape) == 4
            padding = [0, 1, 0, 3] if is_view else [0] * 4
            defines |= port_defines(port, value.shape, value.dtype, padding)
            if is_view:
                value = np.pad(value, [(size, 0) for size in padding], constant_values=np.nan)
            buffers[port] = self._buffer(value)
        defines |= {each.get("name"): node.attributes[each.get("param")] for each in layer.iter("Define")}

        source = HEADERS + "".join(f"#define {name} {value}\n" for name, value in defines.items())
        source += f"// Layer {node.get_friendly_name().rstrip('0123456789')}\n"  # layers share a build here
        source += "".join(
            (self._file.parent / each.get("filename")).read_text() for each in layer.iter("Source")
        )
        options = [word for each in layer.iter("CompilerOptions") for word in each.get("options").split()]
        self.programs.add(Source(source, tuple(options)))
        self._run(Source(source, tuple(options)), layer, buffers, shape)
        self.profiling_info.append(SimpleNamespace(node_type=node.get_type_name()))
        return self.device.download(buffers["OUTPUT0"], shape, dtype)

    def _run(self, source, layer, buffers, shape):
        program = self.device.compile(source)
        (kernel,) = program.all_kernels()  # the plugin insists on one
        assert kernel.function_name == layer.find("Kernel").get("entry")
        assert kernel.num_args == len(layer.find("Buffers"))
        for tensor in layer.iter("Tensor"):
            kernel.set_arg(
                int(tensor.get("arg-index")), buffers[tensor.get("type").upper() + tensor.get("port-index")]
            )
        sizes = (work_sizes(layer.find("WorkSizes").get(name), shape) for name in ("global", "local"))
        cl.enqueue_nd_range_kernel(self.device.queue, kernel, *sizes)

    def _buffer(self, value):
        if isinstance(value, RemoteTensor) and not self.copies_inputs:
            return value.buffer
        return self.device.upload(np.asarray(value))


class SourcesOnly(GpuPlugin):
    """Notes the programs that the plugin would build, and runs none."""

    def _run(self, source, layer, buffers, shape):
        pass
