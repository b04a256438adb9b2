"""Run by the Python that has torch: the sample on the given model and prompts, and torch's own tensors."""

import json
import runpy
import sys

import torch

import pagedcl

torch.manual_seed(0)
torch.set_num_threads(1)
sys.argv.pop(0)
sample = runpy.run_path(sys.argv[0], run_name="__main__")
model, prompts = sample["model"], sample["tokenizer"](sample["texts"]).input_ids
ours = sample["generate"](model, prompts, 20)
model.set_attn_implementation("eager")
read = [torch.tensor([prompt + answer[:-1]]) for prompt, answer in zip(prompts, ours, strict=True)]
theirs = [model(ids).logits[0, -20:].argmax(-1) for ids in read]

tensor = torch.randn(1, 2, 5, 16, dtype=torch.bfloat16)
out = pagedcl.sdpa(tensor, tensor, tensor)
exact = torch.nn.functional.scaled_dot_product_attention(*[tensor.double()] * 3)
torch.testing.assert_close(out, exact.bfloat16(), atol=2e-2, rtol=2e-2)

print(json.dumps({"ours": ours, "theirs": torch.stack(theirs).tolist()}))
