"""Reads a model once, and works out all that does not depend on the shapes of its inputs."""

import math
import warnings
from collections.abc import Callable

import openvino as ov

from pagedcl.cl_kernels.device import Device
from pagedcl.errors import CapacityError, ModelError
from pagedcl.lowering import host, movement
from pagedcl.lowering.constants import (
    MOST_COPIED,
    copy_small_constants,
    device_slabs,
    host_copy,
    widen_narrow_codes,
)
from pagedcl.lowering.elements import C_TYPES, NIBBLES, is_float
from pagedcl.lowering.nodes import RULES, Dataflow, LoweringRule, Node, Value, is_ours
from pagedcl.lowering.ops import DECODE, FALLBACK
from pagedcl.lowering.tensors import Known, Storage
from pagedcl.lowering.untuned import warn_of_untuned_products

Progress = Callable[[int, int], None]

_SMALL = 64  # elements; more than any shape has, and fewer than any weight
_BOUNDARY = ("Parameter", "Result", "Constant")
_NEVER_FOLDED = ("ReadValue", "Assign", "RandomUniform", "Multinomial")
_KEEPS_VALUES = ("Convert", "Reshape", "Squeeze", "Unsqueeze", "Transpose")


def rule_for(op: ov.Node) -> LoweringRule | None:
    """How the node runs on the device, if it can."""
    if DECODE.accepts(op):
        return DECODE
    rule = RULES.get(op.get_type_name())
    if rule is None or not rule.accepts(op):
        return None
    inputs = [port.get_element_type().get_type_name() for port in rule.operands(op)]
    outputs = [port.get_element_type().get_type_name() for port in op.outputs()]
    usable = all(each in C_TYPES for each in inputs + outputs) and not set(outputs) & set(NIBBLES)
    return rule if usable else None


def runs_on_device(op: ov.Node) -> bool:
    return op.get_type_name() in _BOUNDARY or rule_for(op) is not None


class Graph(Dataflow):
    """The nodes in order, without dead ones or repeats, and with small constant subgraphs folded."""

    def __init__(self, model: ov.Model, cpu_fallback: bool) -> None:
        widen_narrow_codes(model)
        copy_small_constants(model)
        super().__init__()
        self._values: dict[int, list[Value]] = {}  # by the node's instance id
        self._seen: dict[object, list[Value]] = {}
        for op, rule, operands in _live_ops(model):
            self._values[op.get_instance_id()] = self._add(op, rule, [self._value(each) for each in operands])
        self.inputs = [self._value(port) for port in model.inputs]
        self.outputs = [self._value(result.input_value(0)) for result in model.get_results()]
        self._find_uses()
        self._find_chained_linears()
        self._check_fallback(cpu_fallback)

    def load(self, device: Device, precision: str, progress: Progress | None = None) -> int:
        """Put the weights on the device, and return the bytes that they take."""
        storages = self._place_constants(device.caps.max_buffer)
        sizes: dict[Storage | Node, int] = {s: s.content.nbytes for s in storages if s.content is not None}
        sizes.update((node, _packed_bytes(node, precision)) for node in self.nodes if node.rule.prepare)
        done, total, taken = 0, sum(sizes.values()), 0
        if total > device.caps.global_memory:
            name, memory = device.caps.name, device.caps.global_memory
            raise CapacityError(f"the model's weights need {total:,} bytes; {name} has {memory:,}")
        # Largest first: the host pages that it is read from then never come on top of a full device.
        order = dict(sizes)
        for node in self.nodes:
            if node.type == "Linear" and node.inputs[0].between_linears:  # it needs the first one's bounds
                order[node] = min(order[node], order[self.producers[node.inputs[0]]])
        for item in sorted(order, key=order.__getitem__, reverse=True):
            if isinstance(item, Storage):
                taken += item.upload(device).size
            elif item.rule.prepare:
                item.prepared = item.rule.prepare(item, device, precision)
                taken += getattr(item.prepared, "nbytes", 0)
            done += sizes[item]
            if progress:
                progress(done, total)
        warn_of_untuned_products(self.nodes)
        return taken

    def table_sizes(self) -> dict[int, int]:
        """For each input that indexes a constant table, such as token ids, the number of its rows."""
        sizes: dict[int, int] = {}
        for node in self.nodes:
            if node.type != "Gather":
                continue
            table, indices, axis = node.inputs
            while indices in self.producers and self.producers[indices].type in _KEEPS_VALUES:
                indices = self.producers[indices].inputs[0]
            is_table = table.constant and is_float(table.dtype)
            if is_table and indices in self.inputs and table.dims and axis.known:
                position, rows = self.inputs.index(indices), table.dims[axis.known.array.item()] or 0
                sizes[position] = min(rows, sizes.get(position, rows))
        return sizes

    def _place_constants(self, max_buffer: int) -> list[Storage]:
        """Copy the large constants that the host reads, and return the storages to upload."""
        used, read_by_host = dict.fromkeys(self.outputs), set()
        for node in self.nodes:
            for position, value in enumerate(node.inputs if node.type != "ShapeOf" else ()):
                used[value] = None
                if node.rule is FALLBACK or position in node.rule.host_inputs:
                    read_by_host.add(value)
        storages = []
        for value in used:
            if not value.known or _is_small(value):
                continue
            if value.known.size <= MOST_COPIED:
                storages.append(value.known.storage)
            elif value in read_by_host:
                value.known = host_copy(value.known)
            else:
                slabs = device_slabs(value.known, max_buffer)
                storages += [slab.storage for slab in slabs]
                self.on_device[value] = movement.concatenate(slabs, 0) if len(slabs) > 1 else slabs[0]
        return storages

    def _value(self, port: ov.Output) -> Value:
        return self._values[port.get_node().get_instance_id()][port.get_index()]

    def _add(self, op: ov.Node, rule: LoweringRule, inputs: list[Value]) -> list[Value]:
        kind, outputs = op.get_type_name(), [Value.of(port) for port in op.outputs()]
        if kind in ("Parameter", "Result"):
            return outputs
        if kind == "Constant":
            return self._constant(op.get_tensor_view(), outputs[0])
        node = Node(op, kind, rule, {}, inputs, outputs)
        if rule is not FALLBACK:
            node.attributes = op.attributes if is_ours(op) else op.get_attributes()
        if rule is not FALLBACK and not is_ours(op) and len(inputs) == op.get_input_size():
            key = kind, op.get_type_info().version_id, repr(node.attributes), node.dtype, *inputs
            if self._seen.setdefault(key, outputs) is not outputs:
                return self._seen[key]
        constants = [value.known for value in inputs if value.known]
        evaluable = all(map(_is_small, outputs)) and not is_ours(op) and kind not in _NEVER_FOLDED
        node.on_host = evaluable and rule is not FALLBACK
        foldable = evaluable and len(constants) == len(inputs)
        if foldable and (results := host.evaluate(node, constants)):
            outputs[:] = [
                self._constant(r.value, value)[0] for r, value in zip(results, outputs, strict=True)
            ]
            return outputs
        for value in outputs:
            self.producers[value] = node
            value.constant = kind != "ReadValue" and all(each.constant for each in inputs)
        self.nodes.append(node)
        return outputs

    def _constant(self, tensor: ov.Tensor, value: Value) -> list[Value]:
        value.constant, value.known = True, Known(tensor, list(tensor.shape), constant=True)
        if tensor.size > _SMALL:
            return [value]
        return self._seen.setdefault((value.dtype, value.known.shape, value.known.array.tobytes()), [value])

    def _find_uses(self) -> None:
        for value in self.outputs:
            value.readers += 1
            value.needs_f32 = True
        for node in reversed(self.nodes):
            if node.type == "ShapeOf":
                continue
            decides_shape = any(value.decides_shape for value in node.outputs)
            node.on_host |= decides_shape and node.rule is not FALLBACK and node.type != "ReadValue"
            read = [value for value in node.outputs if value.readers]
            needed = bool(read) or decides_shape or node.type == "Assign"
            rounded = node.rule.rounded_inputs(node)
            for position, value in enumerate(node.inputs):
                value.decides_shape |= decides_shape or position in node.rule.host_inputs
                if not needed or position in node.rule.host_inputs:
                    continue
                value.readers += node.inputs.index(value) == position
                if position in rounded:
                    value.feeds_matrix_units = True
                elif position in node.rule.moves:
                    value.feeds_matrix_units |= any(each.feeds_matrix_units for each in read)
                    value.needs_f32 |= any(each.needs_f32 for each in read)
                else:
                    value.needs_f32 = True

    def _find_chained_linears(self) -> None:
        linears = [node for node in self.nodes if node.type == "Linear" and is_ours(node.op)]
        written = {node.outputs[0] for node in linears if not node.attributes["has_residual"]}
        for node in linears:
            x = node.inputs[0]
            if x in written and x.readers == node.inputs.count(x) == 1 and not node.attributes["has_norm"]:
                x.between_linears = True

    def _check_fallback(self, allowed: bool) -> None:
        nodes = [node for node in self.nodes if node.rule is FALLBACK]
        if not nodes:
            return
        names = ", ".join(f"{node.type} {node.name!r}" for node in nodes[:8])
        names += f" and {len(nodes) - 8} more" if len(nodes) > 8 else ""
        if not allowed:
            raise ModelError(f"there is no OpenCL lowering for {names}, and OCL_CPU_FALLBACK is off")
        warnings.warn(f"OpenVINO's CPU plugin will run {names}: there is no OpenCL lowering", stacklevel=2)


def _live_ops(model: ov.Model) -> list[tuple[ov.Node, LoweringRule, list[ov.Output]]]:
    """What the results and the state depend on, in order. A rule may keep some inputs to itself."""
    roots = [*model.get_results(), *model.get_sinks(), *model.get_parameters()]
    live, found = {op.get_instance_id() for op in roots}, []
    for op in reversed(model.get_ordered_ops()):
        if op.get_instance_id() in live:
            rule = rule_for(op) or FALLBACK
            operands = rule.operands(op)
            live.update(port.get_node().get_instance_id() for port in operands)
            found.append((op, rule, operands))
    return found[::-1]


def _packed_bytes(node: Node, precision: str) -> int:
    """About what packed weights take on the device, where f16 narrows those in f32."""
    if node.type.endswith("Convolution") and len(node.inputs) == 1:
        return math.prod(node.op.get_input_shape(1)) * 2
    arrays = [matrix.values for matrix in getattr(node.op, "matrices", ())]
    return sum(array.size * min(array.itemsize, 2 if precision == "f16" else 4) for array in arrays)


def _is_small(value: Value) -> bool:
    if value.dims is None or None in value.dims:
        return False
    return math.prod(size or 0 for size in value.dims) <= _SMALL
