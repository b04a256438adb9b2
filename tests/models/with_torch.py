"""Run by the Python that has torch: the sample on the given model and prompts, and torch's own tensors."""

import json
import runpy
import sys

import torch

import pagedcl

torch.manual_seed(0)
sys.argv.pop(0)
sample = runpy.run_path(sys.argv[0], run_name="__main__")
model, prompts = sample["model"], sample["tokenizer"](sample["texts"]).input_ids
ours = sample["generate"](model, prompts, 8)
model.set_attn_implementation("eager")
theirs = [model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, -8:] for ids in prompts]

tensor = torch.randn(1, 2, 5, 16, dtype=torch.bfloat16)
out = pagedcl.sdpa(tensor, tensor, tensor)
exact = torch.nn.functional.scaled_dot_product_attention(*[tensor.double()] * 3)
torch.testing.assert_close(out, exact.bfloat16(), atol=2e-2, rtol=2e-2)

print(json.dumps({"ours": ours, "theirs": torch.stack(theirs).tolist()}))
