"""What transformers makes of some folders. Run by the Python that has it: `ask_transformers.py IN OUT`."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def tokenized(folder, texts, conversations):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer.encode(text) for text in texts]
    chats = [tokenizer.apply_chat_template(each, add_generation_prompt=True) for each in conversations]
    return {
        "ids": ids,
        "decoded": [tokenizer.decode(each, skip_special_tokens=True) for each in ids],
        "chats": [chat["input_ids"] for chat in chats],
        "eos": tokenizer.eos_token_id,
    }


def modelled(folder, ids):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    generation, _ = model._prepare_generation_config(None)  # with the defaults that `generate` fills in
    return {
        "logits": model(torch.tensor([ids])).logits[0].tolist(),
        "context": model.config.max_position_embeddings,
        "generation": generation.to_dict(),
    }


if __name__ == "__main__":
    asked = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    answers = {folder: tokenized(folder, asked["texts"], asked["chats"]) for folder in asked["tokenizers"]}
    answers |= {folder: modelled(folder, asked["ids"]) for folder in asked["models"]}
    Path(sys.argv[2]).write_text(json.dumps(answers), encoding="utf-8")
