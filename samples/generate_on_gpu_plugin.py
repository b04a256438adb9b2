"""Answer a question on OpenVINO's own GPU plugin, with pagedcl's attention as custom ops.

python samples/generate_on_gpu_plugin.py smollm2 "What is the capital of France?"
"""

import argparse
import tempfile

import numpy as np

import pagedcl
from pagedcl.custom_ops import PagedRequest
from pagedcl.loading import load_model
from pagedcl.transformations import sdpa_to_paged_attention, select_logit_rows

BLOCK_SIZE = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder that optimum-intel exported")
parser.add_argument("question")
parser.add_argument("--new-tokens", type=int, default=64)
parser.add_argument("--precision", help="f16 or f32; by default f16 on a GPU")
parser.add_argument("--kv-precision", help="such as i8; by default the precision")
arguments = parser.parse_args()

source = load_model(arguments.model)
tokens = source.tokenizer.encode_chat([{"role": "user", "content": arguments.question}])
prompt_length = len(tokens)
blocks = (prompt_length + arguments.new_tokens) // BLOCK_SIZE + 1

paged = sdpa_to_paged_attention(source.graph)
select_logit_rows(paged)  # only the last token's logits are wanted
# The plugin reads the kernels' files when it compiles the model.
with tempfile.TemporaryDirectory() as folder:
    model, config = pagedcl.to_custom_gpu_ops(
        paged,
        folder,
        precision=arguments.precision,
        kv_precision=arguments.kv_precision,
        num_blocks=blocks,
        block_size=BLOCK_SIZE,
        max_sequences=1,
    )
    request = PagedRequest(model, config)  # it holds the caches, and pads each step to one of a few sizes

    past = 0
    for _ in range(arguments.new_tokens):
        new = len(tokens) - past
        inputs = {
            "input_ids": tokens[past:],
            "logit_rows": [new - 1],
            "past_lens": [past],
            "subsequence_begins": [0, new],
            "block_indices": np.arange(blocks),  # the one sequence has them all
            "block_indices_begins": [0, blocks],
        }
        # Without padding in a batch, each kind of position that a model may take is the same.
        kinds = {"position_ids", "token_positions", "padded_positions"}
        inputs |= {
            port.any_name: np.arange(past, past + new) for port in model.inputs if port.any_name in kinds
        }
        past += new
        tokens.append(int(request.infer(inputs)[0].argmax()))
        if tokens[-1] in source.eos_token_ids:
            break

print(source.tokenizer.decode(tokens[prompt_length:]))
