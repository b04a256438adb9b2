"""A transformers model with pagedcl's paged attention as its attention function. It needs torch.

python samples/transformers_attention.py HuggingFaceTB/SmolLM2-135M-Instruct "Paris is" "One, two,"
"""

import argparse

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import pagedcl

BLOCK_SIZE = 16


def paged_attention(module, query, key, value, attention_mask, *, attention, plan, caches, **unused):
    """transformers has [1, heads, tokens, size], and wants [1, tokens, heads, size] back."""
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return attention.run(plan, query, key, value, caches[module.layer_idx])[None], None


AttentionInterface.register("pagedcl", paged_attention)


@torch.no_grad()
def generate(model, prompts: list[list[int]], count: int, kv_dtype: str | None = None) -> list[list[int]]:
    """Greedy tokens, for a model like Llama in f32. Each step is one row, with no padding between prompts."""
    config, size = model.config, model.model.layers[0].self_attn.head_dim
    heads = config.num_attention_heads, config.num_key_value_heads
    attention = pagedcl.PagedAttention(*heads, size, size, BLOCK_SIZE, "f32", kv_dtype)
    blocks_each = (max(map(len, prompts)) + count) // BLOCK_SIZE + 1
    block_tables = torch.arange(len(prompts) * blocks_each).view(len(prompts), blocks_each)
    caches = [attention.new_cache(block_tables.numel()) for _ in model.model.layers]

    model.set_attn_implementation("pagedcl")
    new, past, answers = list(map(torch.tensor, prompts)), torch.zeros(len(prompts), dtype=int), []
    for _ in range(count):
        begins = torch.tensor([0, *map(len, new)]).cumsum(0)
        positions = [first + torch.arange(len(tokens)) for first, tokens in zip(past, new, strict=True)]
        step = {"attention": attention, "plan": attention.plan(past, begins, block_tables), "caches": caches}
        logits = model(
            torch.cat(new)[None], position_ids=torch.cat(positions)[None], use_cache=False, **step
        ).logits
        new, past = list(logits[0, begins[1:] - 1].argmax(-1, keepdim=True)), past + begins.diff()
        answers.append(torch.cat(new))
    return torch.stack(answers, dim=1).tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint's folder or hub id")
    parser.add_argument("texts", nargs="+", help="to continue")
    arguments = parser.parse_args()
    name, texts = arguments.model, arguments.texts
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for text, answer in zip(texts, generate(model, tokenizer(texts).input_ids, 8), strict=True):
        print(repr(text + tokenizer.decode(answer)))
