"""Generate with optimum-intel's OVModelForCausalLM, on the device OCL.

Needs optimum-intel and a folder that it exported:

    optimum-cli export openvino -m HuggingFaceTB/SmolLM2-135M-Instruct --weight-format fp16 smollm2
    python samples/optimum_generate.py smollm2 --compare
"""

import argparse

from optimum.intel import OVModelForCausalLM
from transformers import AutoTokenizer

import pagedcl

PROMPTS = ["The capital of France is", "Once upon a time, in a small village, there"]
# Left alone, the CPU plugin rounds to bf16 and quantises its cache, which can change a token.
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--compare", action="store_true", help="run in f32, and check against the CPU plugin")
    arguments = parser.parse_args()

    pagedcl.patch_openvino()
    config = EXACT if arguments.compare else {}
    model = OVModelForCausalLM.from_pretrained(arguments.folder, device="OCL", ov_config=config)

    tokenizer = AutoTokenizer.from_pretrained(arguments.folder, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    stock = (
        OVModelForCausalLM.from_pretrained(arguments.folder, ov_config=EXACT) if arguments.compare else None
    )
    for search, beams in [("Greedy search", 1), ("Beam search", 3)]:
        options = {"max_new_tokens": 12, "do_sample": False, "num_beams": beams}
        tokens = model.generate(**inputs, **options)
        print(f"{search}:", *map(repr, tokenizer.batch_decode(tokens, skip_special_tokens=True)), sep="\n  ")
        if stock is not None:
            if not tokens.equal(stock.generate(**inputs, **options)):
                raise SystemExit("These are not the CPU plugin's tokens.")
            print("  These are the same tokens as on the CPU plugin.")


if __name__ == "__main__":
    main()
