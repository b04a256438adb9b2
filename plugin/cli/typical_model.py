"""One layer of Llama-3-8B's shape, for when no model is named. Its zeros take no memory."""

import numpy as np

from pagedcl.loading import ModelSource
from pagedcl.loading.families.llama_config import LlamaConfig
from pagedcl.loading.families.weights import StoredTensor
from pagedcl.weight import Weight

HIDDEN, MLP, VOCABULARY = 4096, 14336, 128256
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
GROUP_SIZE = 128  # of int4 weights that share a scale
_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": VOCABULARY,
}


def typical_model(bits: int) -> ModelSource:
    """In f16, int8 or int4. As optimum-intel exports int4, the embeddings and the head then have 8 bits."""

    def tensor(name: str, shape: tuple[int, ...]) -> StoredTensor:
        if len(shape) == 1:
            return np.ones(shape, np.float16)
        if bits == 16:
            return np.zeros(shape, np.float16)
        outputs, inputs = shape
        width, groups = (4, inputs // GROUP_SIZE) if bits == 4 and ".layers." in name else (8, 1)
        codes = np.zeros((outputs, inputs * width // 8), np.uint8)
        return Weight(codes, f"u{width}", np.full((1, groups), 2.0**-8), 2 ** (width - 1))

    shapes = LlamaConfig.parse(_CONFIG).tensor_shapes()
    return ModelSource.from_weights(_CONFIG, {name: tensor(name, shape) for name, shape in shapes.items()})
