"""The peers of `benchmarks.model`. Each yields its rows one by one, so a failure keeps the earlier ones."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pagedcl.engine.speed import median_seconds
from pagedcl.loading import ModelSource

_WARM_UP_STEPS = 2


class Answer(NamedTuple):
    """What pagedcl generated for a prompt, with the log-probabilities of each step's likeliest tokens."""

    prompt: list[int]
    token_ids: list[int]
    top: list[dict[int, float]]


def measure_transformers(
    source: ModelSource, answer: Answer, prefill: int, new_tokens: int, repeats: int
) -> Iterator[tuple[str, float]]:
    """The same weights in f16, with a static cache under a CUDA graph. Without CUDA: eager, in f32."""
    import torch
    import transformers

    cuda = torch.cuda.is_available()
    device = torch.device("cuda" if cuda else "cpu")
    model = _torch_model(source, device, torch.float16 if cuda else torch.float32)
    torch.set_grad_enabled(False)

    long_prompt = torch.randint(model.config.vocab_size, (1, prefill), device=device)
    seconds = median_seconds(lambda: model(long_prompt, logits_to_keep=1).logits.argmax().item(), repeats + 2)
    yield "prefill ms", 1000 * seconds

    start = len(answer.prompt) + len(answer.token_ids) - 1
    slots = torch.arange(-(-(start + new_tokens) // 16) * 16, device=device)
    cache = transformers.StaticCache(config=model.config, max_cache_len=len(slots))
    prompt = torch.tensor([answer.prompt], device=device)
    logits = model(prompt, past_key_values=cache, logits_to_keep=1).logits[0, -1].float()
    token, position = torch.zeros_like(prompt[:, :1]), torch.full_like(prompt[:, :1], len(answer.prompt))

    def step() -> None:
        mask = (slots <= position).view(1, 1, 1, -1)
        logits.copy_(model(token, mask, position, past_key_values=cache).logits[0, -1])
        token.copy_(logits.argmax())
        position.add_(1)

    # Follow our tokens, so that both sides score the same sequence: prefill, eager steps, then the graph's.
    run, differences = step, []
    for index, top in enumerate(answer.top):
        if index:
            token.fill_(answer.token_ids[index - 1])
            run()
        theirs = logits.log_softmax(0)[list(top)].cpu().numpy()
        differences.append(np.abs(theirs - list(top.values())).max())
        if cuda and index == _WARM_UP_STEPS:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
            run = graph.replay
    yield "log-probability difference", float(np.max(differences))
    yield "logits' standard deviation", logits.std().item()

    def decode() -> None:
        position.fill_(start)
        for layer in cache.layers:
            layer.cumulative_length.fill_(start)
        for _ in range(new_tokens):
            run()
        token.item()

    yield "decode tokens/s", new_tokens / median_seconds(decode, repeats)


def _torch_model(source: ModelSource, device: Any, dtype: Any) -> Any:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**source.config, attn_implementation="sdpa")
    with torch.device("meta"):  # or it would spend a minute on weights of its own
        model = transformers.LlamaForCausalLM(config)
    tensors = {name: torch.from_numpy(weight).to(device, dtype) for name, weight in source.weights.items()}
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    model.load_state_dict(tensors, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return model.eval()


def measure_genai(
    folder: str, answer: Answer, prefill: int, new_tokens: int, repeats: int
) -> Iterator[tuple[str, float]]:
    """`LLMPipeline` on the CPU as it comes, by its own clock. It computes in bf16 where the processor can."""
    import openvino as ov
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(folder, "CPU")

    def metrics(length: int, count: int) -> list[Any]:
        prompts = np.random.default_rng().choice(answer.prompt, (repeats + 1, 1, length))
        settings = {"max_new_tokens": count, "ignore_eos": True, "do_sample": False}
        return [pipeline.generate(ov.Tensor(prompt), **settings).perf_metrics for prompt in prompts][1:]

    runs = metrics(len(answer.prompt), new_tokens)
    yield "decode tokens/s", 1000 / float(np.median([run.get_tpot().mean for run in runs]))
    yield "prefill ms", float(np.median([run.get_ttft().mean for run in metrics(prefill, 1)]))
