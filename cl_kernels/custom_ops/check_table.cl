// Checks a step's block table once for all layers, in one work-group, and writes table.cl's Table.
//
//   past_lens      [MAX_SEQUENCES]   subsequence_begins    [MAX_SEQUENCES + 1]
//   block_indices  [MAX_BLOCKS]      block_indices_begins  [MAX_SEQUENCES + 1]
//
// A kernel cannot raise. After a wrong table, the layers write nothing to their caches and give NaN.

#include "custom_ops/table.cl"

TAKES(NUM_BLOCKS, NUM_BLOCKS >= 1);  // in a cache
TAKES(MAX_BLOCKS, MAX_BLOCKS >= 1);
TAKES(CONTEXT_LIMIT, CONTEXT_LIMIT >= 1);

// Returns whether the lengths and offsets are right.
INLINE bool list_sequences(global const int *past_lens, global const int *begins, global const int *block_begins,
                           global Table *table) {
    bool valid = begins[0] == 0 && block_begins[0] >= 0 && block_begins[MAX_SEQUENCES] <= MAX_BLOCKS;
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
    return valid;
}

// How many new tokens go to this slot. A sequence has one position in each block that could.
INLINE int count_writers(global const Table *table, global const int *blocks, int slot) {
    int writers = 0;
    for (int i = 0; i < table->count; i++) {
        const Sequence sequence = table->sequences[i];
        const int first = sequence.past + ((slot - sequence.past) & (BLOCK_SIZE - 1));
        for (int position = first; position < sequence.past + sequence.tokens; position += BLOCK_SIZE)
            writers += slot_at(sequence, blocks, position) == slot;
    }
    return writers;
}

kernel void pagedcl_check_table(global const int *past_lens, global const int *begins, global const int *blocks,
                                global const int *block_begins, global Table *table) {
    local int faults, shared_slots;
    const int own = get_local_id(0), stride = get_local_size(0);
    if (own == 0) {
        faults = !list_sequences(past_lens, begins, block_begins, table);
        shared_slots = 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    const int listed = min(block_begins[MAX_SEQUENCES], MAX_BLOCKS);
    for (int i = own; i < listed; i += stride)
        if (blocks[i] < 0 || blocks[i] >= NUM_BLOCKS) atomic_inc(&faults);
    barrier(CLK_LOCAL_MEM_FENCE);
    const int tokens = faults ? 0 : begins[MAX_SEQUENCES];
    for (int token = own; token < tokens; token += stride)
        if (count_writers(table, blocks, token_slot(table, blocks, token)) > 1) atomic_inc(&shared_slots);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (own == 0) table->tokens = faults || shared_slots ? INT_MAX : tokens;
}
