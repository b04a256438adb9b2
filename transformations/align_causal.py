"""causal=True over a state that beam_idx reorders becomes a mask that is causal at the sequence's end.

ScaledDotProductAttention-13 aligns `causal` with the first key. But OpenVINO's CPU plugin fuses this
one pattern into an op that aligns it with the last, and models are written for that behaviour.
"""

import openvino as ov
import openvino.opset13 as ops

from pagedcl.transformations.graph import NodePass, constant, dimension, replace_with_node
from pagedcl.transformations.paging import Declined
from pagedcl.transformations.paging.caches import find_layer


class AlignCausalMask(NodePass):
    ROOTS = ("opset13.ScaledDotProductAttention",)

    def rewrite(self, node: ov.Node) -> bool:
        if not node.get_attributes()["causal"]:
            return False
        try:
            layer = find_layer(node)
        except Declined:
            return False
        if not all(cached.is_variable and cached.reorder for cached in (layer.key, layer.value)):
            return False
        inputs = node.input_values()
        total = dimension(inputs[1], 2)
        past = ops.subtract(total, dimension(inputs[0], 2))
        keys, queries = (ops.range(start, total, constant(1), "i64") for start in (constant(0), past))
        inputs[3:4] = ops.less_equal(keys, ops.unsqueeze(queries, constant([0, 1, 3]))).outputs()
        aligned = ops.scaled_dot_product_attention(*inputs[:3])
        aligned.set_arguments(inputs)  # the factory has no argument for sinks
        replace_with_node(node, aligned)
        return True
