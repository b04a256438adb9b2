"""Which files hold a model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pagedcl.errors import ModelError
from pagedcl.loading.formats.checkpoint import SHARD_INDEX, SINGLE_FILE
from pagedcl.loading.formats.files import is_listed

LANGUAGE_MODEL = "openvino_language_model.xml"  # of a model that also reads images
# The graphs that turn token ids into its inputs.
EMBEDDING_FILES = {
    "inputs_embeds": "openvino_text_embeddings_model.xml",
    "per_layer_inputs": "openvino_text_embeddings_per_layer_model.xml",
}
# The files that can hold a model, best first, each with patterns for all that belongs to it.
MODEL_FILES = {
    "openvino_model.xml": ["openvino_model.*"],
    LANGUAGE_MODEL: ["openvino_language_model.*", "openvino_text_embeddings_*model.*"],
    SINGLE_FILE: [SINGLE_FILE],
    SHARD_INDEX: ["model*.safetensors*"],
    "model.onnx": ["model.onnx*"],
    "onnx/model.onnx": ["onnx/model.onnx*"],
}
EXPECTED = f"expected one of {', '.join(MODEL_FILES)}"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


def main_file(folder: Path) -> Path | None:
    known = [folder / name for name in MODEL_FILES if is_listed(folder / name)]
    graphs = [path for path in folder.glob("*.xml") if "tokenizer" not in path.name]
    return known[0] if known else graphs[0] if len(graphs) == 1 else None


def ir_files(graph: Path) -> list[Path]:
    """An IR's two files, and those of the embeddings that it takes."""
    text = graph.read_bytes() if graph.name == LANGUAGE_MODEL else b""
    others = [graph.with_name(name) for input, name in EMBEDDING_FILES.items() if input.encode() in text]
    return [path for each in (graph, *others) for path in (each, each.with_suffix(".bin"))]


def adapter_file(folder: Path) -> Path | None:
    return next((folder / name for name in _ADAPTER_FILES if is_listed(folder / name)), None)


def refuse_adapter(folder: Path) -> None:
    if adapter := adapter_file(folder):
        raise ModelError(
            f"{adapter} belongs to an adapter such as LoRA, which pagedcl does not apply; merge it with "
            "PEFT's merge_and_unload, or load a folder without the adapter's files"
        )


def graph_files(graph: Path) -> list[Path]:
    """An IR's or an ONNX model's file, and those that hold its weights."""
    if graph.suffix.lower() == ".xml":
        weights = [graph.with_suffix(".bin")]
    else:
        import onnx  # slow to import, and needed nowhere else here

        try:
            model = onnx.load(graph, format="protobuf", load_external_data=False)
        except Exception:  # not ONNX: OpenVINO reads it as another format, or says what is wrong
            return [graph, graph.with_suffix(".bin")]
        weights = [graph.parent / name for name in set(_external_files(model))]
    # The readers look beside a link or beside its target, depending on their release.
    return [graph, *weights, *(graph.resolve().parent / path.name for path in weights)]


def _external_files(message: Any) -> Iterator[str]:
    """Tensors lie at any depth: in initializers, attributes, subgraphs and functions."""
    for field in message.DESCRIPTOR.fields:
        if field.name == "external_data":
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        elif field.message_type:
            value = getattr(message, field.name)
            single = hasattr(value, "DESCRIPTOR")
            for child in value if not single else [value] if message.HasField(field.name) else []:
                yield from _external_files(child)
