"""Generate text: a batch of prompts at once, then one answer as it is written.

python samples/generate.py [folder or hub id]
"""

import argparse

import pagedcl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
llm = pagedcl.LLM(parser.parse_args().model)

# A string is continued as it stands. The prompts share each step, and one paged cache.
prompts = ["The capital of Japan is", "One, two, three, four,"]
for prompt, done in zip(prompts, llm.generate(prompts, max_new_tokens=8, stop="\n"), strict=True):
    print(prompt + done.text)

# Messages go through the model's chat template.
question = [{"role": "user", "content": "What is the capital of France?"}]
for delta in llm.stream(question, max_new_tokens=32):
    print(delta.text, end="", flush=True)
print()
