"""Models that also read images, used for text.

optimum-intel exports one as several graphs. Its language model takes embeddings, so that an image's can be
put among the text's. Here the graphs that text needs are joined into an ordinary decoder of token ids.
"""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pagedcl.errors import InputError, ModelError
from pagedcl.loading.formats.files import is_listed
from pagedcl.loading.formats.model_files import EMBEDDING_FILES, LANGUAGE_MODEL
from pagedcl.transformations.graph import DYNAMIC, constant, convert, new_input, port_name, replace, shape_of

TEXT_ONLY = (
    "LLM and the server read text only. To give a model images, call pagedcl.patch_openvino(), "
    "then use optimum-intel's OVModelForVisualCausalLM.from_pretrained(folder, device='OCL')"
)
_MEDIA = ("image", "video", "audio")
# Words in the names of the graphs that text does not need. mtp is a head that drafts tokens.
_NOT_FOR_TEXT = (*_MEDIA, "vision", "speech", "resampler", "projector", "tokenizer", "mtp")
_AS_THEY_ARE = ("attention_mask", "position_ids", "beam_idx")


def text_decoder(file: Path, read: Callable[[Path], ov.Model], config: Mapping[str, Any]) -> ov.Model:
    """The graph in this file, made to take input_ids if it is a vision model's language model."""
    model = read(file)
    inputs = {port_name(parameter): parameter for parameter in model.get_parameters()}
    if file.name != LANGUAGE_MODEL or "input_ids" in inputs:
        return model
    _warn_of_unknown_graphs(file.parent)
    ids = new_input("input_ids", ov.Type.i64, [DYNAMIC, DYNAMIC])
    model.add_parameters([ids])
    for name, parameter in inputs.items():
        if not parameter.output(0).get_target_inputs() and name not in _AS_THEY_ARE:
            model.remove_parameter(parameter)
        elif name in EMBEDDING_FILES:
            embeddings = _embeddings(file.with_name(EMBEDDING_FILES[name]), read, ids, parameter)
            if name == "inputs_embeds" and type(scale := config.get("scale_emb")) in (int, float):
                embeddings = ops.multiply(embeddings, ops.constant(scale, embeddings.element_type)).output(0)
            _feed(model, parameter, embeddings)
        elif name == "token_type_ids":  # 0 is text
            _feed(model, parameter, ops.broadcast(constant(0), ops.shape_of(ids)).output(0))
        elif name == "position_ids" and len(shape := shape_of(parameter.output(0))) == 3:
            # [axes, batch, length]: time, height and width, which are all the same for text.
            positions = new_input(name, parameter.get_element_type(), [DYNAMIC, DYNAMIC])
            model.add_parameters([positions])
            axes = 3 if shape[0] == DYNAMIC else shape[0]
            _feed(model, parameter, ops.concat([ops.unsqueeze(positions, constant(0))] * axes, 0).output(0))
        elif name not in _AS_THEY_ARE:
            raise ModelError(f"{file} has the input {name!r}, which pagedcl cannot make from text")
    try:
        model.validate_nodes_and_infer_types()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ModelError(f"the graphs in {file.parent} do not fit together: {cause}") from error
    return model


def refuse_media(content: object) -> None:
    """Given a prompt, or the content of a message in OpenAI's or transformers' form."""
    for part in content if isinstance(content, list | tuple) else [content]:
        if is_media(part.get("type") if isinstance(part, Mapping) else type(part).__name__):
            raise InputError(TEXT_ONLY)


def is_media(name: object) -> bool:
    """Whether this name of a field or a type stands for an image, a video or a sound."""
    return isinstance(name, str) and any(word in name.lower() for word in (*_MEDIA, "pixel"))


def _embeddings(file: Path, read: Callable[[Path], ov.Model], ids: ov.Node, wanted: ov.Node) -> ov.Output:
    if not is_listed(file):
        raise ModelError(f"{file} is missing: {LANGUAGE_MODEL} gets its {port_name(wanted)} from it")
    model = read(file)
    if len(model.inputs) != 1 or len(model.outputs) != 1 or not model.input().element_type.is_integral():
        raise ModelError(f"{file} must have token ids as its only input, and one output")
    [parameter], [result] = model.get_parameters(), model.get_results()
    parameter.output(0).set_names(set())
    replace(parameter.output(0), convert(ids.output(0), parameter.get_element_type()))
    output = result.input_value(0)
    if not output.partial_shape.compatible(shape := wanted.get_partial_shape()):
        raise ModelError(f"{file} gives {output.partial_shape}, but {port_name(wanted)} is {shape}")
    result.set_argument(0, constant(0, np.float32))  # or the passes would find it among the readers
    output.set_names(set())
    return output


def _feed(model: ov.Model, parameter: ov.Node, value: ov.Output) -> None:
    model.remove_parameter(parameter)
    parameter.output(0).set_names(set())
    replace(parameter.output(0), convert(value, parameter.get_element_type()))


def _warn_of_unknown_graphs(folder: Path) -> None:
    unknown = [
        path.name
        for path in sorted(folder.glob("openvino_*.xml"))
        if path.name not in (LANGUAGE_MODEL, *EMBEDDING_FILES.values())
        if not any(word in path.name for word in _NOT_FOR_TEXT)
    ]
    if unknown:
        warnings.warn(f"{folder} also has {', '.join(unknown)}, which pagedcl does not use", stacklevel=2)
