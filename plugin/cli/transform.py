"""Rewrite a model's attention as PagedAttention, and report on each layer.

What cannot be proved right is left as it was, and the report says why. With --custom-ops the
attention then becomes custom ops of OpenVINO's GPU plugin, and their files are saved beside the model.
"""

import argparse
import json
import tempfile
from pathlib import Path

import openvino as ov

from pagedcl.api.core import Core
from pagedcl.cli.flags import flag
from pagedcl.custom_ops import to_custom_gpu_ops
from pagedcl.errors import InputError
from pagedcl.transformations import LayerReport, Rewrite, page_attention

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
        "--device", help="the OpenCL device to write the kernels for (default: the fastest GPU)"
    )


def run(arguments: argparse.Namespace) -> None:
    given = {name: getattr(arguments, name) for name in (*_CUSTOM_OPTIONS, "device")}
    options = {name: value for name, value in given.items() if value is not None}
    if options and not arguments.custom_ops:
        raise InputError(f"{flag(next(iter(options)))} needs --custom-ops")
    if arguments.custom_ops and not arguments.output:
        raise InputError("--custom-ops needs -o OUT.xml")
    if arguments.model.suffix in (".bin", ".safetensors"):
        raise InputError(f"{arguments.model} holds only weights; name an IR's .xml file, or an .onnx file")
    if arguments.output:
        _check_output(arguments.model, arguments.output)
    rewrite = page_attention(Core().read_model(arguments.model))
    for index, layer in enumerate(rewrite.layers):
        print(f"layer {index}: {_describe(layer)}")
    print(_summary(rewrite))
    model, target = rewrite.model, arguments.output
    if arguments.custom_ops:
        model, config = to_custom_gpu_ops(model, target.parent, name=_layers_file(target).stem, **options)
    if target:
        _save(model, target)
        print(f"saved {target}")
    if arguments.custom_ops:
        print(f"compile it for GPU with {json.dumps(config, ensure_ascii=False)}")


def _layers_file(target: Path) -> Path:
    return target.with_suffix(".layers.xml")


def _check_output(source: Path, target: Path) -> None:
    if target.suffix != ".xml" or target.is_dir():
        raise InputError(f"the output must be a file whose name ends in .xml, not {target}")
    taken = {path.resolve().with_suffix("") for path in (target, _layers_file(target))}
    if source.suffix != ".onnx" and source.resolve().with_suffix("") in taken:
        raise InputError(f"the output would overwrite the input, {source}")


def _describe(layer: LayerReport) -> str:
    def known(size: int) -> str:
        return str(size or "?")

    facts = [f"{known(layer.num_heads)} heads"]
    if layer.reason is None:
        facts.append(f"{layer.num_kv_heads} KV heads")
    facts += [f"K size {known(layer.k_head_size)}", f"V size {known(layer.v_head_size)}"]
    options = {
        f"window {layer.sliding_window}": layer.sliding_window,
        "ALiBi": layer.alibi,
        "sinks": layer.sinks,
        f"soft cap {layer.softcap:g}": layer.softcap,
    }
    facts += [name for name, used in options.items() if used]
    return ", ".join(facts) + ("; paged" if layer.reason is None else f"; left as SDPA: {layer.reason}")


def _summary(rewrite: Rewrite) -> str:
    if not rewrite.paged:
        return "no layer is paged" if rewrite.layers else f"nothing to page: {rewrite.reason}"
    limit = f", verified up to {rewrite.context_limit:,} tokens" if rewrite.context_limit else ""
    return f"every layer is paged{limit}"


def _save(model: ov.Model, target: Path) -> None:
    """Writes beside the target and then renames, so that a failure leaves no half-written model."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder) / "model.xml"
        try:
            ov.save_model(model, draft, compress_to_fp16=False)
        except RuntimeError as error:
            raise OSError(f"cannot write {target}: {str(error).strip().splitlines()[-1]}") from error
        draft.with_suffix(".bin").replace(target.with_suffix(".bin"))
        draft.replace(target)
