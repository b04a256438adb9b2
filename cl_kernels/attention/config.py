"""An attention kernel as it is built for a target: its tiling, its defines and its text."""

from typing import NamedTuple

from pagedcl.cl_kernels.attention.geometry import Geometry
from pagedcl.cl_kernels.attention.heads import HeadsVariant
from pagedcl.cl_kernels.attention.intel.tiling import (
    SquareTiling,
    choose_square_tiling,
    count_square_workers,
    square_products,
)
from pagedcl.cl_kernels.attention.scoring import Switches
from pagedcl.cl_kernels.attention.tiling import (
    AttentionProblem,
    choose_hopper_tiling,
    choose_tiling,
    count_workers,
)
from pagedcl.cl_kernels.device import Source, Target
from pagedcl.cl_kernels.device.source import Defines, assemble
from pagedcl.cl_kernels.pieces import ceil_div, round_up

_MAX_FOLDED_BYTES = 288 << 10  # of parts, for one work-group to reduce sooner than a launch would


class Variant(NamedTuple):
    """What a call's options and tensors decide of the text."""

    switches: Switches
    mask_type: str = "none"  # scoring.cl's MASK, or "new" for its NEW_MASK
    aligned: bool = True  # whether all vectors consist of whole pieces
    bulk: bool = False  # whether Hopper's copy engine can fetch the keys and values
    heads: HeadsVariant | None = None  # if its items can prepare their own


class KernelConfig:
    """The narrow kernel, for decode, or the wide one. It needs no device."""

    def __init__(
        self, target: Target, geometry: Geometry, wide: bool, may_fold_reduction: bool = True
    ) -> None:
        self.target = target
        self.geometry = geometry
        self.wide = wide
        self.name = "paged_attention" if geometry.block_size else "sdpa_opt"
        caps, backend = target.caps, target.backend.for_operand(geometry.format.operand)
        self.products = square_products(target, geometry)
        self.problem = AttentionProblem(geometry, wide, bool(self.products))
        hopper = choose_hopper_tiling(caps, geometry) if wide and backend.warpgroups else None
        squares = choose_square_tiling(target, geometry, wide) if self.products else None
        built_in = hopper or squares or choose_tiling(caps, backend, geometry, wide)
        self.tiling = target.tuning.choose(self.problem, built_in)
        self.work_group = self.tiling.subgroups * backend.lanes
        if isinstance(self.tiling, SquareTiling):
            self.workers = count_square_workers(target, geometry, self.tiling)
        else:
            self.workers = count_workers(caps, self.work_group, self.tiling.local_bytes(geometry))
        self.part_floats = round_up(self.tiling.rows * (round_up(geometry.v_size, 16) + 2), 32)  # results.cl
        # All heads cost the same, so one job is split among at most a head's share of the workers.
        split_bytes = ceil_div(self.workers, geometry.kv_heads) * geometry.group * geometry.v_size * 4
        self.folds_reduction = (
            may_fold_reduction and backend.sees_other_groups and not wide and split_bytes <= _MAX_FOLDED_BYTES
        )
        self._reads_once = backend.warpgroups and not wide

    def defines(self, switches: Switches, mask_type: str) -> Defines:
        """What the kernel's body takes, under our entry point or a custom op's."""
        geometry = self.geometry
        return {
            **geometry.defines(),
            **self.tiling.defines(),
            **dict(switches),
            "GROUP": geometry.group,
            "WORK_GROUP": self.work_group,
            "MASK": "none" if mask_type == "new" else mask_type,
            "NEW_MASK": mask_type == "new",
            "ELEMENT_IS_OPERAND": geometry.dtype == geometry.format.operand,
            "FOLD_REDUCTION": self.folds_reduction,
            "READ_ONCE": self._reads_once,
        }

    def source(self, variant: Variant) -> Source:
        """The program with the kernel `name`, and `reduce_parts`."""
        defines = {**self.defines(variant.switches, variant.mask_type), "ALIGNED": variant.aligned}
        defines["OWN_HEADS"], heads = variant.heads is not None, ["heads"] if variant.heads else []
        if variant.heads:
            defines.update(variant.heads.defines(self.target, self.geometry))
        if isinstance(self.tiling, SquareTiling):
            return self._square_source(self.tiling, heads, defines)
        files = [self.name, *heads, "workers"]
        if self.tiling.asynchronous:
            files = [f"hopper/{self.name}", "hopper/kernel"]
            defines |= {
                "BULK": variant.bulk,
                "HAS_MASK": variant.mask_type != "none",
                "ADDED_MASK": variant.mask_type not in ("none", "bool", "new"),
                "QUERY_STAGES": self.tiling.query_stages(self.geometry, self.target.caps),
            }
        paths = [f"attention/{file}.cl" for file in (*files, "reduce_parts")]
        return self.target.tiled_source(*paths, operand=self.geometry.format.operand, defines=defines)

    def _square_source(self, tiling: SquareTiling, heads: list[str], defines: Defines) -> Source:
        """The back end's instructions, with products by squares in place of its tiles."""
        caps, backend = self.target.caps, self.target.backend
        loader = "staged_loader" if tiling.is_staged else "direct_loader"
        files = [f"intel/{self.name}", f"intel/{loader}", *heads, "intel/workers", "reduce_parts"]
        text = assemble(
            backend.headers[0],
            f"tile/{self.products}.cl",
            *(f"attention/{file}.cl" for file in files),
            defines={**backend.defines(caps), **defines, "LOCAL_BYTES": tiling.local_bytes(self.geometry)},
        )
        return Source(text, backend.options(caps, tiling.large_registers))
