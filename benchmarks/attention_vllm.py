"""FlashAttention-3 and FlashMLA, as vLLM's wheel has them. Each function sets one up, and gives its call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.attention_cases import PAGE, Data

_MLA_PAGE = 64  # the only size that FlashMLA takes


def flash_attention_3(data: Data, tensors: list, layout: str) -> Callable[[], Any]:
    """On our pages, planned beforehand as in vLLM, or on packed keys, which it copies in bulk."""
    import torch
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    case, lengths, (query, keys, values) = data.case, data.past + data.new, tensors
    options: dict[str, Any] = {"causal": True, "cu_seqlens_q": _ints(data.token_begins)}
    longest = {"max_seqlen_q": int(data.new.max()), "max_seqlen_k": int(lengths.max())}
    if layout == "packed":
        slots = torch.from_numpy(np.concatenate([data.slots(each) for each in range(len(lengths))])).cuda()
        keys, values = keys[slots], values[slots]
        options["cu_seqlens_k"] = _ints(np.cumsum([0, *lengths]))
    else:
        keys, values = (each.unflatten(0, (-1, PAGE)) for each in (keys, values))
    latent = None
    if case.options.get("latent"):  # it takes the two parts of a key, and of a query, apart
        (latent, query), (values, keys) = (each.split(case.v_size, dim=-1) for each in (query, keys))
    if layout != "packed":
        plan = get_scheduler_metadata(
            batch_size=len(lengths), num_heads_q=case.heads, num_heads_kv=case.kv_heads,
            headdim=query.shape[-1], headdim_v=case.v_size, cache_seqlens=_ints(lengths),
            qkv_dtype=torch.float16, page_size=PAGE, **longest, **options,
        )  # fmt: skip
        options |= {"scheduler_metadata": plan, "seqused_k": _ints(lengths), "block_table": _table(data)}
    return lambda: flash_attn_varlen_func(
        query, keys, values, q_v=latent, softmax_scale=case.k_size**-0.5, fa_version=3, **longest, **options
    )


def flash_mla(data: Data, tensors: list) -> Callable[[], Any]:
    """For latent decode. Its first call makes the plan that the others use."""
    import torch
    from vllm.v1.attention.ops.flashmla import flash_mla_with_kvcache, get_mla_metadata

    slots = data.dense_slots()
    batch, length = slots.shape
    slots = np.pad(slots, [(0, 0), (0, -length % _MLA_PAGE)])
    pages = tensors[1][torch.from_numpy(slots.reshape(-1, _MLA_PAGE)).cuda()]
    table, lengths = _ints(np.arange(len(pages)).reshape(batch, -1)), _ints(np.full(batch, length))
    query, plan = tensors[0].unsqueeze(1), get_mla_metadata()[0]
    return lambda: flash_mla_with_kvcache(query, pages, table, lengths, data.case.v_size, plan)[0]


def _table(data: Data) -> Any:
    counts = np.diff(data.page_begins)
    table = np.zeros((len(counts), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = data.pages
    return _ints(table)


def _ints(values: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(values.astype(np.int32)).cuda()
