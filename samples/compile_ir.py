"""Compile a decoder that optimum-intel exported, and continue some token ids greedily.

python samples/compile_ir.py smollm2/openvino_model.xml 504 3575 282 4649 314
"""

import argparse

import numpy as np

import pagedcl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="openvino_model.xml")
    parser.add_argument("token_ids", type=int, nargs="+")
    parser.add_argument("--new-tokens", type=int, default=8)
    parser.add_argument("--precision", choices=["f16", "f32"], help="by default f16 on a GPU")
    arguments = parser.parse_args()

    core = pagedcl.Core()  # in place of openvino.Core()
    config = {"INFERENCE_PRECISION_HINT": arguments.precision} if arguments.precision else {}
    compiled = core.compile_model(arguments.model, "OCL", config)
    layers = sum(op.get_type_name() == "PagedAttention" for op in compiled.get_runtime_model().get_ops())
    print(f"{layers} PagedAttention layers on {core.get_property('OCL', 'FULL_DEVICE_NAME')}")

    request = compiled.create_infer_request()  # it holds the KV cache between calls
    tokens, past = list(arguments.token_ids), 0
    for _ in range(arguments.new_tokens):
        inputs = {
            "input_ids": np.array([tokens[past:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(past, len(tokens))[None],  # not every model takes these
            "beam_idx": np.array([0]),
        }
        logits = request.infer({port.any_name: inputs[port.any_name] for port in compiled.inputs})["logits"]
        past = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    print("New token ids:", *tokens[len(arguments.token_ids) :])


if __name__ == "__main__":
    main()
