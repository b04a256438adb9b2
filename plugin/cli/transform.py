"""Rewrite a model's attention as PagedAttention, and report on each layer.

What cannot be proved right is left as it was, and the report says why.
"""

import argparse
import tempfile
from pathlib import Path

import openvino as ov

from pagedcl.core import Core
from pagedcl.errors import InputError
from pagedcl.transformations import LayerReport, Rewrite, page_attention


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="IN.xml", help="an IR or an ONNX file")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="OUT.xml", help="where to save the result (default: only report)"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.output:
        _check_output(arguments.model, arguments.output)
    rewrite = page_attention(Core().read_model(arguments.model))
    for index, layer in enumerate(rewrite.layers):
        print(f"layer {index}: {_describe(layer)}")
    print(_summary(rewrite))
    if arguments.output:
        _save(rewrite.model, arguments.output)
        print(f"saved {arguments.output}")


def _check_output(source: Path, target: Path) -> None:
    if target.suffix != ".xml" or target.is_dir():
        raise InputError(f"the output must be a file whose name ends in .xml, not {target}")
    if source.suffix != ".onnx" and target.resolve().with_suffix("") == source.resolve().with_suffix(""):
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
