"""Rewrite a model's attention as PagedAttention, and report on each layer.

What cannot be proved right is left as it was, and the report says why. With --custom-ops the
attention then becomes custom ops of OpenVINO's GPU plugin, and their files are saved beside the model.
"""

import argparse
import glob
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import openvino as ov

from pagedcl.api.core import Core
from pagedcl.cl_kernels.attention.paged import KV_FORMATS
from pagedcl.cli.escapes import escaped, json_line
from pagedcl.cli.flags import flag
from pagedcl.custom_ops import to_custom_gpu_ops
from pagedcl.errors import InputError
from pagedcl.loading.formats.model_files import graph_files
from pagedcl.transformations import LayerReport, Rewrite, page_attention
from pagedcl.transformations.paged_interface import stored_context_limit, stored_limit_reason

_CUSTOM_OPTIONS = {
    "num_blocks": "blocks in each cache (default: 256)",
    "block_size": "tokens in a block (default: 16)",
    "max_sequences": "sequences in one step (default: 16)",
    "max_blocks": "entries in block_indices (default: as many as there are blocks)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="IN.xml", help="an IR or an ONNX file")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="OUT.xml", help="where to save the result (default: only report)"
    )
    custom = parser.add_argument_group("for OpenVINO's GPU plugin")
    custom.add_argument(
        "--custom-ops", action="store_true", help="also write OUT.layers.xml and its .cl files"
    )
    for name, meaning in _CUSTOM_OPTIONS.items():
        custom.add_argument(flag(name), type=int, metavar="N", help=meaning)
    custom.add_argument(
        "--precision", choices=["f16", "f32"], help="of attention's products (default: f16 for a GPU)"
    )
    custom.add_argument(
        "--kv-precision", choices=["f32", "f16", *KV_FORMATS], help="of the caches (default: the precision)"
    )
    custom.add_argument(
        "--device", help="the OpenCL device to write the kernels for (default: the fastest GPU)"
    )


def run(arguments: argparse.Namespace) -> None:
    given = {
        name: getattr(arguments, name) for name in (*_CUSTOM_OPTIONS, "precision", "kv_precision", "device")
    }
    options = {name: value for name, value in given.items() if value is not None}
    if options and not arguments.custom_ops:
        raise InputError(f"{flag(next(iter(options)))} needs --custom-ops")
    if arguments.custom_ops and not arguments.output:
        raise InputError("--custom-ops needs -o OUT.xml")
    if arguments.model.suffix in (".bin", ".safetensors"):
        raise InputError(f"{arguments.model} holds only weights; name an IR's .xml file, or an .onnx file")
    target = arguments.output
    if target:
        if target.suffix != ".xml":
            raise InputError(f"the output must be a file whose name ends in .xml, not {target}")
        inputs = _files_of(arguments.model)
        _check_outputs([target, target.with_suffix(".bin")], inputs)
    original = Core().read_model(arguments.model)
    rewrite = page_attention(original)
    for index, layer in enumerate(rewrite.layers):
        print(escaped(f"layer {index}: {_describe(layer)}"))
    for index, state in enumerate(rewrite.states):
        print(f"state {index}: {state.op}, {' x '.join(map(str, state.shape))} floats a sequence")
    print(escaped(_summary(rewrite)))
    if not target:
        return
    # The drafts lie on the target's file system, so that they can be renamed into place.
    with tempfile.TemporaryDirectory(dir=next(filter(Path.is_dir, target.absolute().parents))) as scratch:
        drafts, model = Path(scratch, "drafts"), rewrite.model
        drafts.mkdir()
        if arguments.custom_ops:
            layers = _layers_file(target.parent.resolve() / target.name)
            if min(str(layers)) < " ":
                raise InputError(f"the GPU plugin cannot read a path with control characters: {layers}")
            if rewrite.paged and rewrite.inputs and (lacking := _beyond_custom_ops(rewrite)):
                print(f"the custom ops have no {lacking}, so the saved model keeps SDPA")
                model = original
            model, config = to_custom_gpu_ops(model, drafts, name=layers.stem, **options)
            if (limit := stored_context_limit(model)) not in (None, rewrite.context_limit):
                print(f"the saved model ends at {limit:,} tokens: {stored_limit_reason(model)}")
        _save(model, drafts / target.name, target)
        names = sorted((draft.name for draft in drafts.iterdir()), key=lambda name: name == target.name)
        _check_outputs([target.with_name(name) for name in names], inputs)
        _move_all(names, drafts, target.parent, Path(scratch, "replaced"))
    print(escaped(f"saved {target}"))
    if arguments.custom_ops:
        print(f"compile it for GPU with {json_line(config | {'CONFIG_FILE': str(layers)})}")


def _beyond_custom_ops(rewrite: Rewrite) -> str | None:
    if rewrite.states:
        return "recurrent layers"
    return "shared caches" if any(layer.shares_cache for layer in rewrite.layers) else None


def _layers_file(model: Path) -> Path:
    return model.with_suffix(".layers.xml")


def _files_of(model: Path) -> list[Path]:
    """The model's graph, its weights, and the files of its custom ops."""
    layers = _layers_file(model)
    kernels = model.parent.glob(f"{glob.escape(layers.stem)}.*.cl")
    return [path for path in (*graph_files(model), layers, *kernels) if os.path.isfile(path)]  # noqa: PTH113


def _check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    for output in filter(Path.exists, outputs):
        if output.is_dir():
            raise InputError(f"{output} is a folder, so the output cannot go there")
        if source := next(filter(output.samefile, inputs), None):
            raise InputError(f"the output would overwrite the input, {source}")
        if output.suffix == ".bin" and not output.with_suffix(".xml").exists():
            raise InputError(f"the output would overwrite {output}, which is not part of an IR")


def _describe(layer: LayerReport) -> str:
    def known(size: int) -> str:
        return str(size or "?")

    facts = [f"{known(layer.num_heads)} heads"]
    if layer.reason is None:
        facts.append(f"{layer.num_kv_heads} KV heads")
    facts += [f"K size {known(layer.k_head_size)}", f"V size {known(layer.v_head_size)}"]
    options = {
        f"window {layer.sliding_window}": layer.sliding_window,
        f"chunks of {layer.chunk_size}": layer.chunk_size,
        "ALiBi": layer.alibi,
        "sinks": layer.sinks,
        "an earlier layer's cache": layer.shares_cache,
        f"soft cap {layer.softcap:g}": layer.softcap,
    }
    facts += [name for name, used in options.items() if used]
    return ", ".join(facts) + ("; paged" if layer.reason is None else f"; left as SDPA: {layer.reason}")


def _summary(rewrite: Rewrite) -> str:
    if not rewrite.paged:
        return "no layer is paged" if rewrite.layers else f"nothing to page: {rewrite.reason}"
    limit = f", verified up to {rewrite.context_limit:,} tokens" if rewrite.context_limit else ""
    notes = [f"for text only: {name} is taken to be 0" for name in rewrite.zero_inputs]
    notes += [f"pagedcl cannot page it past that: {rewrite.limit_reason}"] if rewrite.limit_reason else []
    return "; ".join([f"every layer is paged{limit}", *notes])


def _save(model: ov.Model, draft: Path, target: Path) -> None:
    try:
        ov.save_model(model, draft, compress_to_fp16=False)
    except RuntimeError as error:
        raise OSError(f"cannot write {target}: {str(error).strip().splitlines()[-1]}") from error


def _move_all(names: list[str], source: Path, folder: Path, replaced: Path) -> None:
    """Moves every file or none: after a failure, the folder has the files that it had."""
    folder.mkdir(parents=True, exist_ok=True)
    replaced.mkdir()
    with ExitStack() as undo:
        for name in reversed(names):  # the old graph leaves first, and the new one arrives last
            if os.path.lexists(folder / name):
                (folder / name).replace(replaced / name)
                undo.callback((replaced / name).replace, folder / name)
        for name in names:
            (source / name).replace(folder / name)
            undo.callback((folder / name).unlink)
        undo.pop_all()
