// Checks a step's block table once for all layers, in one work-group, and writes table.cl's Table.
//
//   past_lens      [MAX_SEQUENCES]   subsequence_begins    [MAX_SEQUENCES + 1]
//   block_indices  [MAX_BLOCKS]      block_indices_begins  [MAX_SEQUENCES + 1]
//
// A kernel cannot raise. After a wrong table, the layers write nothing to their caches and give NaN.

#include "custom_ops/table.cl"

kernel void pagedcl_check_table(global const int *past_lens, global const int *begins, global const int *blocks,
                                global const int *block_begins, global Table *table) {
    local int strays;
    if (get_local_id(0) == 0) strays = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    const int listed = min(block_begins[MAX_SEQUENCES], MAX_BLOCKS);
    for (int i = get_local_id(0); i < listed; i += get_local_size(0))
        if (blocks[i] < 0 || blocks[i] >= NUM_BLOCKS) atomic_inc(&strays);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0)) return;

    bool valid = !strays && begins[0] == 0 && block_begins[0] >= 0 && block_begins[MAX_SEQUENCES] <= MAX_BLOCKS;
    int count = 0, has_past = false;
    for (int i = 0; i < MAX_SEQUENCES; i++) {
        long tokens = (long)begins[i + 1] - begins[i];
        long room = ((long)block_begins[i + 1] - block_begins[i]) * BLOCK_SIZE;
        valid = valid && tokens >= 0 && room >= 0;
        if (tokens <= 0) continue;
        valid = valid && past_lens[i] >= 0 && past_lens[i] + tokens <= min(room, (long)CONTEXT_LIMIT);
        has_past |= past_lens[i] > 0;
        table->sequences[count++] = (Sequence){begins[i], tokens, past_lens[i], block_begins[i]};
    }
    table->count = count;
    table->has_past = has_past;
    table->tokens = valid ? begins[MAX_SEQUENCES] : INT_MAX;
}
