"""Keeping RoPE's angles in f32 while the GPU plugin runs the rest of a model in f16.

In f16, an angle at position 1,000 is off by up to a quarter of a radian. The plugin protects the
spellings of RoPE that it knows, and paging changes the spelling.
"""

from functools import cache
from itertools import islice
from typing import Any

import openvino as ov

from pagedcl.transformations.graph import SDPA, upstream

_MOST_NODES = 64  # an angle that takes more is an activation, and follows the plugin's precision
# Python cannot make the mark that exempts a node from f16, but can copy it from one that an IR gave it to.
_MARKED_IR = b"""<net name="" version="11"><layers>
<layer id="0" name="in" type="Parameter" version="opset1"><data shape="" element_type="f32"/>
<rt_info><attribute name="precise" version="0"/></rt_info>
<output><port id="0" precision="FP32"/></output></layer>
<layer id="1" name="out" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""


def keep_angles_in_f32(model: ov.Model) -> None:
    """Marks each sine and cosine, and the floats that it is computed from."""
    for node in model.get_ops():
        if node.get_type_name() not in ("Sin", "Cos"):
            continue
        sources = list(islice(upstream(node.outputs(), _float_inputs), _MOST_NODES + 1))
        follows_attention = any(each.get_type_name() in (SDPA, "PagedAttention") for each in sources)
        if len(sources) > _MOST_NODES or follows_attention:
            continue
        for source in sources:
            for name, mark in _marks().items():
                source.set_rt_info(mark, name)


def _float_inputs(node: ov.Node) -> list[ov.Output]:
    return [value for value in node.input_values() if value.get_element_type().is_real()]


@cache
def _marks() -> dict[str, Any]:
    (marked,) = ov.Core().read_model(_MARKED_IR).get_parameters()
    return dict(marked.get_rt_info().items())
