"""Running a paged model on OpenVINO's GPU plugin: its caches, and the check that they persist."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import openvino as ov

from pagedcl.cl_kernels.arrays import integers
from pagedcl.cl_kernels.attention.geometry import MAX_POSITION, Geometry
from pagedcl.cl_kernels.attention.sequences import read_sequences
from pagedcl.cl_kernels.pieces import PieceFormat
from pagedcl.custom_ops.padding import STEP_SIZES, Padding
from pagedcl.errors import CapacityError, DeviceError, Error, InputError, ModelError
from pagedcl.transformations.gpu_ops import GPU_OPS, PagedclCheckTable, PagedclWriteCache
from pagedcl.transformations.graph import DYNAMIC, port_name, require_model, shape_of
from pagedcl.transformations.paged_interface import (
    BLOCK_TABLE_INPUTS,
    stored_context_limit,
    stored_limit_reason,
)
from pagedcl.transformations.report import FURTHEST_POSITIONS, furthest_in_sequence

_UNWRITTEN = 0xFF  # in every byte: a NaN that arithmetic does not produce, in f32 and in f16
_WITH_QUERY = {op.__name__ for op in GPU_OPS if op.INPUTS[0] == "query"}


class PagedRequest:
    """Compiles what `to_custom_gpu_ops` made of a paged model, and keeps its caches on the device.

    The ops write to the caches, which are inputs. OpenVINO does not promise that such a write reaches the
    caller's tensor, so the constructor runs one token and raises DeviceError unless every cache has changed.

    A step is padded to the next of `step_sizes`, in tokens. A longer one than the last runs as it is.
    """

    def __init__(
        self,
        model: ov.Model,
        config: Mapping[str, Any],
        device: str = "GPU",
        core: ov.Core | None = None,
        *,
        step_sizes: Iterable[int] = STEP_SIZES,
    ) -> None:
        require_model(model)
        nodes = model.get_ordered_ops()
        writers = [node for node in nodes if node.get_type_name() == PagedclWriteCache.__name__]
        tables = [node for node in nodes if node.get_type_name() == PagedclCheckTable.__name__]
        if len({tuple(node.input_values()) for node in tables}) != 1:
            raise ModelError(
                "a PagedRequest needs a paged model, with one block table, from to_custom_gpu_ops"
            )
        if model.is_dynamic() and config.get("CACHE_DIR"):
            raise InputError(
                "CACHE_DIR must be empty: the plugin crashes on a cached model with dynamic custom ops"
            )
        caches = {port_name(port): port for node in writers for port in node.input_values()[2:4]}
        blocks, _, self.block_size, _ = shape_of(next(iter(caches.values())))
        self._cache_type = next(iter(caches.values())).get_element_type()
        self.num_blocks = blocks - 1  # the last is the ops' own
        self.context_limit = stored_context_limit(model) or MAX_POSITION
        self._limit_reason = stored_limit_reason(model)
        self._table = {port_name(port): shape_of(port)[0] for port in tables[0].input_values()}
        ours = caches.keys() | self._table.keys()
        self._other_inputs = {port_name(port): port for port in model.inputs if port_name(port) not in ours}
        attended = [port for node in writers for port in node.input_values()[:2]]
        attended += [node.input_value(0) for node in nodes if node.get_type_name() in _WITH_QUERY]
        self._padding = Padding(model, attended, ours, step_sizes)

        core = core or ov.Core()
        try:
            self.compiled = core.compile_model(model, device, dict(config))
            self.request = self.compiled.create_infer_request()
            context = core.get_default_context(device)
            self.caches = {
                name: context.create_tensor(port.get_element_type(), port.get_shape(), {})
                for name, port in caches.items()
            }
            self._empty_caches()
            self._verify_caches(device)
            self._empty_caches()  # or the trial token would pass for somebody's past
        except Error:
            raise
        except RuntimeError as error:
            raise DeviceError(f"OpenVINO's {device} plugin cannot run the model: {error}") from error

    def infer(self, inputs: Mapping[str, Any]) -> Any:
        """One step. The inputs are the paged model's, by name and without the caches.

        Rows past the end of subsequence_begins are padding. The outputs have as many rows as the inputs.
        """
        expected = self._other_inputs.keys() | self._table.keys()
        lacks_furthest = FURTHEST_POSITIONS in expected - set(inputs)
        if set(inputs) != (expected - {FURTHEST_POSITIONS} if lacks_furthest else expected):
            raise InputError(f"the inputs must be {sorted(expected)}, not {sorted(map(str, inputs))}")
        tokens = {name: np.asarray(inputs[name]) for name in self._other_inputs if name in inputs}
        for name, values in tokens.items():
            wanted = self._other_inputs[name].get_partial_shape()
            if not wanted.compatible(ov.PartialShape(list(values.shape))):
                raise InputError(f"{name} must be of shape {wanted}, not {values.shape}")
        rows = self._padding.count_rows(tokens)
        table = [integers(inputs[name], name) for name in self._table]
        self._check_table(table, rows)
        if lacks_furthest:
            tokens[FURTHEST_POSITIONS] = furthest_in_sequence(tokens["position_ids"], table[1])
        outputs = self.request.infer(self._padding.pad(tokens, rows) | self._padded(table))
        return self._padding.trim(outputs, rows)

    def _check_table(self, table: list[np.ndarray], rows: int) -> None:
        geometry = Geometry(1, 1, 1, 1, "f32", PieceFormat("f32", "f32"), self.block_size)
        past_lens, begins, blocks, block_begins = table
        paged = read_sequences(geometry, past_lens, begins, blocks, block_begins)
        for name, values, room in zip(BLOCK_TABLE_INPUTS, table, self._table.values(), strict=True):
            if len(values) > room:
                raise CapacityError(f"{name} has {len(values)} entries, and the model has room for {room}")
        if len(paged.slots) > rows:
            raise InputError(f"subsequence_begins ends at {len(paged.slots)}, past the {rows} tokens")
        if paged.largest_block >= self.num_blocks:
            raise InputError(
                f"block {paged.largest_block} is out of range: there are {self.num_blocks} blocks"
            )
        if len(np.unique(paged.slots)) < len(paged.slots):
            raise InputError("two new tokens would be written to one slot: block_indices repeats a block")
        if (longest := paged.sequences.keys.max(initial=0)) > self.context_limit:
            why = f", which is pagedcl's: {self._limit_reason}" if self._limit_reason else ""
            raise CapacityError(
                f"a sequence of {longest:,} tokens passes the limit of {self.context_limit:,}{why}"
            )

    def _padded(self, table: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Repeating each list's last entry adds empty sequences."""
        padded = {}
        for (name, room), values in zip(self._table.items(), table, strict=True):
            padded[name] = np.full(room, values[-1] if len(values) else 0, np.int32)
            padded[name][: len(values)] = values
        return padded

    def _empty_caches(self) -> None:
        for name, cache in self.caches.items():
            unwritten = self._on_host(name)
            unwritten.data.view(np.uint8).fill(_UNWRITTEN)
            cache.copy_from(unwritten)
            self.request.set_tensor(name, cache)

    def _on_host(self, name: str) -> ov.Tensor:
        return ov.Tensor(self._cache_type, self.caches[name].get_shape())

    def _verify_caches(self, device: str) -> None:
        zeros = {
            name: np.zeros(
                [1 if size == DYNAMIC else size for size in shape_of(port)], port.element_type.to_dtype()
            )
            for name, port in self._other_inputs.items()
        }
        self.infer(zeros | dict(zip(self._table, ([0], [0, 1], [0], [0, 1]), strict=True)))
        for name, cache in self.caches.items():
            copy = self._on_host(name)
            cache.copy_to(copy)
            if (copy.data[0].view(np.uint8) == _UNWRITTEN).all():
                raise DeviceError(
                    f"OpenVINO's {device} plugin gives custom ops a copy of {name}, so the cache would not "
                    "persist between steps: use the OCL device instead"
                )
