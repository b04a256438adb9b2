"""Call the kernels directly, with keys of 192 values and values of 128: python samples/unequal_heads.py"""

import numpy as np

import pagedcl

HEADS, KV_HEADS, K_SIZE, V_SIZE, TOKENS = 8, 2, 192, 128, 40

rng = np.random.default_rng(0)
query, key, value = (
    rng.standard_normal((TOKENS, width)).astype(np.float16)
    for width in (HEADS * K_SIZE, KV_HEADS * K_SIZE, KV_HEADS * V_SIZE)
)

# Paged: one sequence in blocks 5, 2 and 7. A prefill of all tokens but one, then a decode step.
attention = pagedcl.PagedAttention(HEADS, KV_HEADS, K_SIZE, V_SIZE, block_size=16)
cache, blocks = attention.new_cache(num_blocks=8), [5, 2, 7]
steps = []
for past, end in [(0, TOKENS - 1), (TOKENS - 1, TOKENS)]:
    plan = attention.plan([past], [0, end - past], blocks, [0, len(blocks)])
    steps.append(attention.run(plan, query[past:end], key[past:end], value[past:end], cache))
paged = np.concatenate(steps)


def heads_first(tokens: np.ndarray, size: int) -> np.ndarray:
    return tokens.reshape(1, TOKENS, -1, size).swapaxes(1, 2)


# Dense: the same tokens at once, as [batch, heads, length, size].
dense = pagedcl.sdpa(
    heads_first(query, K_SIZE), heads_first(key, K_SIZE), heads_first(value, V_SIZE), causal=True
)

print(f"on {attention.device.caps.name}: paged gives {paged.shape}, dense gives {dense.shape}")
print(f"largest difference: {np.abs(heads_first(paged, V_SIZE) - dense).max():.1e}")
