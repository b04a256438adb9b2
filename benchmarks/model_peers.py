"""The peers of `benchmarks.model`. Each yields its rows one by one, so a failure keeps the earlier ones."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.model_checks import Generated, Reference
from pagedcl.cli.speed import median_seconds
from pagedcl.loading import ModelSource
from pagedcl.loading.families.weights import StoredTensor

_WARM_UP_STEPS = 2


class Answer(NamedTuple):
    """What pagedcl generated for a prompt, with the log-probabilities of each step's likeliest tokens."""

    prompt: list[int]
    token_ids: list[int]
    top: list[dict[int, float]]


def measure_transformers(
    model: Any, answer: Answer, prefill: int, new_tokens: int, repeats: int
) -> Iterator[tuple[str, float]]:
    """With a static cache, and under a CUDA graph where there is CUDA."""
    import torch
    import transformers

    device = model.device
    cuda = device.type == "cuda"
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


def transformers_reference(model: Any) -> Reference:
    import torch

    def gaps(sequence: Generated) -> np.ndarray:
        prompt, new = (torch.tensor(part, device=model.device) for part in sequence)
        ids = torch.cat([prompt, new])
        # Padding at the end changes nothing, and spares torch a new attention kernel for each length.
        ids = torch.nn.functional.pad(ids, (0, -len(ids) % 128))
        rows = torch.arange(len(new), device=model.device) + len(prompt) - 1
        logits = model(ids[None], use_cache=False, logits_to_keep=rows).logits[0].float()
        return (logits.amax(1) - logits.gather(1, new[:, None])[:, 0]).cpu().numpy()

    return gaps


def load_transformers(source: ModelSource) -> Any:
    """The same weights, expanded if they are compressed: in f16 with CUDA, and in f32 without."""
    import torch
    import transformers

    torch.set_grad_enabled(False)
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    config = transformers.AutoConfig.for_model(**source.config, attn_implementation="sdpa")
    with torch.device("meta"):  # or it would spend a minute on weights of its own
        model = transformers.AutoModelForCausalLM.from_config(config)
    tensors = {name: _expanded(weight, device).to(dtype) for name, weight in source.weights.items()}
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    model.load_state_dict(tensors, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return model.eval()


def _expanded(weight: StoredTensor, device: str) -> Any:
    import torch

    if isinstance(weight, np.ndarray):
        return torch.from_numpy(weight).to(device)
    codes = torch.from_numpy(weight.values).to(device)
    if weight.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    scales, zero_points = (torch.from_numpy(each).to(device)[..., None] for each in weight.unsigned_scaling())
    return ((codes.reshape(weight.outputs, weight.groups, -1) - zero_points) * scales).reshape(weight.shape)


def measure_genai(
    folder: str, ours: Generated, reference: Reference | None, prefill: int, repeats: int
) -> Iterator[tuple[str, float]]:
    """`LLMPipeline` on the CPU as it comes, by its own clock. It computes in bf16 where the processor can."""
    import openvino as ov
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(folder, "CPU")

    def generate(prompt: Any, count: int) -> Any:
        settings = {"ignore_eos": True, "do_sample": False, "repetition_penalty": 1.0}
        return pipeline.generate(ov.Tensor(np.array([prompt])), max_new_tokens=count, **settings)

    def metrics(length: int, count: int) -> list[Any]:
        prompts = np.random.default_rng().choice(ours.prompt, (repeats + 1, length))
        return [generate(prompt, count).perf_metrics for prompt in prompts][1:]

    runs = metrics(len(ours.prompt), len(ours.token_ids))
    yield "decode tokens/s", 1000 / float(np.median([run.get_tpot().mean for run in runs]))
    yield "prefill ms", float(np.median([run.get_ttft().mean for run in metrics(prefill, 1)]))
    # It also quantises its cache and its activations, so its tokens are reported and not judged.
    [theirs] = generate(ours.prompt, len(ours.token_ids)).tokens
    yield "first tokens that are ours", float(np.equal(theirs, ours.token_ids).cumprod().sum())
    if reference:
        yield "worst gap to the reference", float(reference(Generated(ours.prompt, theirs)).max())
