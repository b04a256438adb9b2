"""Replacing a model's attention by custom ops."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

import openvino as ov

from pagedcl.cl_kernels import Device
from pagedcl.custom_ops.angles import keep_angles_in_f32
from pagedcl.custom_ops.dense import convert_sdpa
from pagedcl.custom_ops.layers import Layers, write_files
from pagedcl.custom_ops.paged import Capacities, PagedConverter
from pagedcl.custom_ops.target import choose_precision, choose_target, plugin_reads_f16
from pagedcl.custom_ops.widen import widen_f16
from pagedcl.errors import Error, InputError, ModelError
from pagedcl.transformations import PagedAttention, RecurrentOp
from pagedcl.transformations.adopt_paged import AdoptPagedAttention
from pagedcl.transformations.align_causal import AlignCausalMask
from pagedcl.transformations.graph import SDPA, convert, replace, require_model, run_passes
from pagedcl.transformations.lifetime import owning_ops
from pagedcl.transformations.paged_interface import limit_to_one_chunk, stored_context_limit

_Converter = Callable[[ov.Node], ov.Output]


def to_custom_gpu_ops(
    model: ov.Model,
    folder: str | os.PathLike[str],
    *,
    precision: str | None = None,
    kv_precision: str | None = None,
    num_blocks: int = 256,
    block_size: int = 16,
    max_sequences: int = 16,
    max_blocks: int | None = None,
    device: Device | str | None = None,
    name: str = "custom_layers",
) -> tuple[ov.Model, dict[str, str]]:
    """A copy of the model, and the config for `ov.Core().compile_model(model, "GPU", config)`.

    SDPA and PagedAttention nodes become custom ops. `name`.xml and its `.cl` files go into the folder,
    written for `device`. A paged model gets caches of `num_blocks`, and room in its block table for
    `max_sequences` and `max_blocks` (by default `num_blocks`); run it with a PagedRequest.
    `precision` is that of attention's products: "f16", the default for a GPU, or "f32". `kv_precision`
    is that of the caches, such as "i8". See docs/custom-ops.md.
    """
    require_model(model)
    folder = _checked_folder(folder, name)
    capacities = Capacities(
        num_blocks, block_size, max_sequences, num_blocks if max_blocks is None else max_blocks
    )
    target = choose_target(device)
    types = choose_precision(target.caps, precision, kv_precision)
    layers = Layers(f"Written by pagedcl for {target.caps.name!a} ({target.backend.name}).")
    converted = model.clone()
    limit_to_one_chunk(converted)
    paged = PagedConverter(layers, target, types, capacities, stored_context_limit(converted))
    if not plugin_reads_f16(target.caps):
        widen_f16(converted)
    if types.ports == "f16":
        keep_angles_in_f32(converted)
    run_passes(converted, AdoptPagedAttention(), AlignCausalMask())
    with owning_ops(converted):
        _replace_attention(converted, paged.convert, lambda node: convert_sdpa(node, layers, target, types))
    if not layers:
        raise ModelError("the model has no ScaledDotProductAttention or PagedAttention node to replace")
    converted.validate_nodes_and_infer_types()
    if paged.unquantised:
        warnings.warn(
            f"{paged.unquantised} of the layers keep an f16 cache: their keys have outlying channels, "
            f"which {kv_precision} would not hold",
            stacklevel=2,
        )
    if converted.get_variables():
        warnings.warn(
            "the GPU plugin compiles a custom op again for each length of the model's state; "
            "page the model first, with pagedcl.transformations.sdpa_to_paged_attention",
            stacklevel=2,
        )
    config = {
        "CONFIG_FILE": str(write_files(layers.files(name), folder)),
        "INFERENCE_PRECISION_HINT": types.ports,
    }
    if converted.is_dynamic():
        config["CACHE_DIR"] = ""  # loaded from the model cache, a dynamic custom op crashes the plugin
    return converted, config


def _replace_attention(model: ov.Model, paged: _Converter, dense: _Converter) -> None:
    for node in model.get_ordered_ops():
        if isinstance(node, RecurrentOp):
            raise ModelError(f"{node.get_type_name()} has no custom op: run this model on the OCL device")
        if isinstance(node, PagedAttention) or node.get_type_name() == SDPA:
            try:
                out = paged(node) if isinstance(node, PagedAttention) else dense(node)
            except Error as error:
                raise type(error)(f"{node.get_friendly_name()!r} cannot be a custom op: {error}") from error
            replace(node.output(0), convert(out, node.get_output_element_type(0)))


def _checked_folder(folder: str | os.PathLike[str], name: str) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"the folder must be a path, not {folder!r}")
    if not isinstance(name, str) or not name or Path(name).name != name:
        raise InputError(f"name must be a file name without a folder, not {name!r}")
    stem = str(Path(folder, name).absolute())
    if any(character < " " for character in stem):  # the plugin puts the path in a // comment
        raise InputError(f"the path cannot hold control characters: {stem!r}")
    path = Path(folder).resolve()
    if any(map(os.path.isfile, (path, *path.parents))):  # unlike Path's, it takes a name that is too long
        raise InputError(f"{path} cannot be a folder: a file is in the way")
    return path
