"""A layer's decode and prefill kernels: those that OCL would run, under the custom ops' entry points."""

from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.cl_kernels.attention.config import KernelConfig
from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.intel.tiling import SquareTiling
from pagedcl.cl_kernels.attention.scoring import Scoring
from pagedcl.cl_kernels.device import Target
from pagedcl.cl_kernels.device.backends import BACKENDS
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.pieces import ceil_div
from pagedcl.custom_ops.layers import Layers, Program, WorkSizes
from pagedcl.transformations.gpu_ops import SHORT_TOKENS, GpuOp
from pagedcl.transformations.graph import constant


class LayerKernels:
    def __init__(
        self,
        target: Target,
        geometry: Geometry,
        scoring: Scoring,
        mask_type: str = "none",
        slopes: np.ndarray | None = None,
        sinks: np.ndarray | None = None,
    ) -> None:
        self.geometry, self._scoring, self._mask_type = geometry, scoring, mask_type
        self.decode = KernelConfig(target, geometry, wide=False, may_fold_reduction=False)
        # Warpgroup products need a program loaded as sm_90a, which the plugin does not do.
        plain = Target(target.caps, BACKENDS["mma"]) if target.backend.warpgroups else target
        self.prefill = KernelConfig(plain, geometry, wide=True, may_fold_reduction=False)
        self.port_bytes = 2 if geometry.dtype == "f16" else 4
        self._has_sinks = sinks is not None
        rows = [np.zeros(geometry.heads) if values is None else values for values in (slopes, sinks)]
        self.per_head = constant(np.array([[rows]], np.float32).view(np.int32), np.int32)
        self.task_defines: Defines = {  # those of tasks.cl
            "KV_HEADS": geometry.kv_heads,
            "GROUP": geometry.group,
            "SHORT_TOKENS": SHORT_TOKENS,
            "DECODE_ROWS": self.decode.tiling.rows,
            "DECODE_KEYS": self.decode.tiling.keys,
            "PREFILL_ROWS": self.prefill.tiling.rows,
            "CAUSAL": scoring.causal,
            "WINDOW": scoring.window,
        }

    def add_decode(
        self,
        layers: Layers,
        op: type[GpuOp],
        inputs: Sequence[ov.Output],
        defines: Defines,
        **attributes: int,
    ) -> ov.Output:
        config = self.decode
        return layers.add(
            op, inputs, self._program(config, defines), port_bytes=self.port_bytes,
            width=ceil_div(config.part_floats, config.work_group), kv_heads=self.geometry.kv_heads,
            tile_rows=config.tiling.rows, work_group=config.work_group, **attributes,
        )  # fmt: skip

    def add_prefill(
        self,
        layers: Layers,
        op: type[GpuOp],
        inputs: Sequence[ov.Output],
        defines: Defines,
        tiles: str,
        **attributes: int,
    ) -> ov.Output:
        """`tiles` is a formula for at least as many as there are. The result's last axis is a value's."""
        config, size = self.prefill, self.geometry.v_size
        sizes = WorkSizes(f"({tiles})*(F/{self.geometry.group})*{config.work_group}", str(config.work_group))
        width = layers.width_for(op, size, sizes)
        program = self._program(config, defines)
        out = layers.add(op, inputs, program, port_bytes=self.port_bytes, width=width, **attributes)
        return out if width == size else ops.slice(out, *(constant([n]) for n in (0, size, 1, 3))).output(0)

    def _program(self, config: KernelConfig, more_defines: Defines) -> Program:
        geometry, tiling, caps = self.geometry, config.tiling, config.target.caps
        backend = config.target.backend.for_operand(geometry.format.operand)
        defines = {
            **backend.defines(caps),
            **config.defines(self._scoring.switches, self._mask_type),
            **self.task_defines,
            **more_defines,
            "PART_ROWS": self.decode.tiling.rows,
            "SINKS": self._has_sinks,
            "SCORE_FACTOR": self._scoring.score_factor,
            "UNIT": self._scoring.unit,
        }
        if isinstance(tiling, SquareTiling):
            defines["LOCAL_BYTES"] = tiling.local_bytes(geometry)
            loader = "staged_loader" if tiling.is_staged else "direct_loader"
            keys = (f"attention/intel/{file}.cl" for file in (config.name, loader))
            files = (backend.headers[0], f"tile/{config.products}.cl", *keys, "custom_ops/on_squares.cl")
        else:
            packed = config.wide and packs_halves(geometry)
            finder = "custom_ops/packed_keys.cl" if packed else f"attention/{config.name}.cl"
            files = (*backend.headers, finder, "custom_ops/on_tiles.cl")
        return Program(defines, files, backend.options(caps, tiling.large_registers))


def packs_halves(geometry: Geometry) -> bool:
    """Whether SDPA's prefill op reads keys and values from pack_halves.cl."""
    return not geometry.block_size and geometry.dtype != geometry.format.operand
