// heads.cl as a launch of its own, for steps in which tokens attend to each other's new keys.

#include "attention/heads.cl"

// queries: [tokens, heads, K_HEAD_SIZE]. A token without a slot is padding.
kernel void prepare_heads(HEAD_PARAMETERS, global const int *slots, int count) {
    const NewHeads heads = NEW_HEADS;
    const uint place = get_global_id(0) / HEAD_TASKS, token = place / KV_HEADS;
    if (token < count && slots[token] >= 0)
        prepare_head(&heads, token, place % KV_HEADS, get_global_id(0) % HEAD_TASKS, place, slots[token]);
}
