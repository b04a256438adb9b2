"""Running a model that is paged already, whose caller chooses the blocks."""

from collections.abc import Sequence

import numpy as np
import openvino as ov

from pagedcl.api.ports import find_port
from pagedcl.cl_kernels.arrays import check_range
from pagedcl.errors import InputError
from pagedcl.lowering.trace import download
from pagedcl.runtime.executable import Executable, Timings
from pagedcl.runtime.paged_runner import BLOCK_SIZE, PagedRunner
from pagedcl.transformations.graph import port_name
from pagedcl.transformations.paged_interface import BLOCK_TABLE_INPUTS


def is_cache(port: ov.Output) -> bool:
    return port_name(port).startswith(("key_cache.", "value_cache."))


class BlockModel:
    def __init__(self, original: ov.Model, executable: Executable, context_limit: int | None) -> None:
        self.executable = executable
        self.context_limit = context_limit
        names = [*BLOCK_TABLE_INPUTS, *(each.name for each in PagedRunner(executable, context_limit).inputs)]
        self.positions = {name: find_port(original.inputs, name, "input") for name in names}
        self.caches = [position for position, port in enumerate(original.inputs) if is_cache(port)]

    def new_session(self) -> "BlockSession":
        return BlockSession(self)

    def release_memory(self) -> None:
        """Each request has its own cache, and nothing else is held."""


class BlockSession:
    """The cache stays on the device, in the kernels' layout, and grows to the highest block that is named.

    The cache inputs are optional, and never read or written. One shaped as OpenVINO's plugins want it,
    [blocks, heads, block size, head size], sets the size and the number of the blocks.
    """

    def __init__(self, model: BlockModel) -> None:
        self._model = model
        self._runner: PagedRunner | None = None

    def run(self, inputs: Sequence[np.ndarray], timings: Timings | None) -> list[np.ndarray]:
        model = self._model
        caches = (inputs[position] for position in model.caches)
        shape = next((cache.shape for cache in caches if cache.ndim == 4 and cache.shape[2]), None)
        most_blocks, block_size = (shape[0], shape[2]) if shape else (2**31, BLOCK_SIZE)
        runner = self._runner or PagedRunner(model.executable, model.context_limit, block_size)
        if shape and block_size != runner.block_size:
            raise InputError(
                f"the cache's blocks hold {runner.block_size} tokens, and cannot change to {block_size}"
            )
        tables = [inputs[model.positions[name]] for name in BLOCK_TABLE_INPUTS]
        past_lens, begins, blocks, _ = tables
        if len(begins) != len(past_lens) + 1:
            raise InputError("subsequence_begins must have one more element than past_lens")
        longest = (past_lens + np.diff(begins.astype(np.int64))).max(initial=0)
        if model.context_limit and longest > model.context_limit:
            raise InputError(
                f"{longest} tokens are more than the model's context limit of {model.context_limit}"
            )
        tokens, values = int(begins[-1]), [inputs[model.positions[each.name]] for each in runner.inputs]
        for each, value in zip(runner.inputs, values, strict=True):
            if len(value) != tokens:
                raise InputError(
                    f"{each.name} has {len(value)} tokens, but subsequence_begins ends at {tokens}"
                )
        runner.check(values)
        check_range(blocks, "block_indices", 0, most_blocks)
        runner.grow(int(blocks.max(initial=0)) + 1)
        outputs = runner.run(values, tables, timings=timings)
        self._runner = runner
        return [download(runner.device, view, rows=tokens) for view in outputs]

    def get_state(self, name: str) -> np.ndarray | None:
        return None

    def set_state(self, name: str, value: np.ndarray | None) -> None:
        """A paged model has no variables."""

    def reset(self) -> None:
        """The caller starts a sequence again by giving it a `past_lens` of 0."""
