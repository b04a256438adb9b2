// Checks a step's block table and divides its attention, in one work-group. The result is table.cl's Table.
//
//   past_lens      [MAX_SEQUENCES]   subsequence_begins    [MAX_SEQUENCES + 1]
//   block_indices  [MAX_BLOCKS]      block_indices_begins  [MAX_SEQUENCES + 1]
//
// A kernel cannot raise. After a wrong table, the layers write nothing to their caches and give NaN.

#include "custom_ops/table.cl"

TAKES(BLOCK_SIZE, IS_POWER_OF_2(BLOCK_SIZE));
TAKES(MAX_BLOCKS, MAX_BLOCKS >= 1);
TAKES(CONTEXT_LIMIT, CONTEXT_LIMIT >= 1);
TAKES(KEYS_WORTH_A_PART, KEYS_WORTH_A_PART >= 1);

#define EACH_SHARED(i, count) for (int i = get_local_id(0); i < (count); i += get_local_size(0))

INLINE int seen_keys(Sequence sequence) { return min(sequence.keys, WINDOW); }

INLINE Sequence given_sequence(local const int *past_lens, local const int *begins, local const int *block_begins,
                               int i) {
    const int tokens = begins[i + 1] - begins[i];
    const Sequence sequence = {begins[i], past_lens[i], block_begins[i], tokens, past_lens[i] + tokens};
    return sequence;
}

INLINE bool is_possible(local const int *past_lens, local const int *begins, local const int *block_begins, int i) {
    const long tokens = (long)begins[i + 1] - begins[i];
    const long room = ((long)block_begins[i + 1] - block_begins[i]) * BLOCK_SIZE;
    if (tokens <= 0) return tokens == 0 && room >= 0;
    return past_lens[i] >= 0 && past_lens[i] + tokens <= min(room, (long)CONTEXT_LIMIT);
}

// The short sequences share the TEAMS in proportion to their keys. So there are at most that many more parts than tiles.
INLINE void list_sequences(local const int *past_lens, local const int *begins, local const int *block_begins,
                           global Table *table) {
    long decode_keys = 0;
    for (int i = 0; i < MAX_SEQUENCES; i++) {
        const Sequence sequence = given_sequence(past_lens, begins, block_begins, i);
        if (is_short(sequence)) decode_keys += (long)tile_count(sequence) * seen_keys(sequence);
    }
    int count = 0, parts = 0, decode_tiles = 0, prefill_tiles = 0, has_past = false;
    for (int i = 0; i < MAX_SEQUENCES; i++) {
        Listed listed = {given_sequence(past_lens, begins, block_begins, i), prefill_tiles, parts};
        const int tiles = tile_count(listed.sequence), keys = seen_keys(listed.sequence);
        if (!tiles) continue;
        if (is_short(listed.sequence)) {
            listed.first_tile = decode_tiles;
            listed.parts = clamp((int)((long)keys * TEAMS / decode_keys), 1, CEIL_DIV(keys, KEYS_WORTH_A_PART));
            decode_tiles += tiles;
            parts += tiles * listed.parts;
        } else {
            prefill_tiles += tiles;
        }
        has_past |= listed.sequence.past > 0;
        table->sequences[count++] = listed;
    }
    table->sequence_count = count;
    table->part_count = parts;
    table->decode_count = decode_tiles;
    table->prefill_count = prefill_tiles;
    table->has_past = has_past;
}

INLINE void list_tasks(Listed listed, global Table *table) {
    for (int i = 0; i < tile_count(listed.sequence); i++) {
        if (!is_short(listed.sequence)) {
            table->prefill_tiles[listed.first_tile + i] = prefill_tile(listed.sequence, i);
            continue;
        }
        const Task tile = decode_tile(listed.sequence, i, listed.first_part + i * listed.parts, listed.parts);
        table->decode_tiles[listed.first_tile + i] = tile;
        for (int part = 0; part < tile.parts; part++) table->parts[tile.first_part + part] = part_of(tile, part);
    }
}

// The last sequence that begins at the token or before it.
INLINE int sequence_of(local const int *begins, int token) {
    int first = 0;
    for (int count = MAX_SEQUENCES; count > 1; count -= count / 2)
        if (begins[first + count / 2] <= token) first += count / 2;
    return first;
}

kernel void pagedcl_check_table(global const int *given_past_lens, global const int *given_begins,
                                global const int *blocks, global const int *given_block_begins, global Table *table) {
    local int past_lens[MAX_SEQUENCES], begins[MAX_SEQUENCES + 1], block_begins[MAX_SEQUENCES + 1];
    local int faults, shared_slots;
    const bool is_first = get_local_id(0) == 0;
    if (is_first) faults = shared_slots = 0;
    EACH_SHARED(i, MAX_SEQUENCES + 1) {
        if (i < MAX_SEQUENCES) past_lens[i] = given_past_lens[i];
        begins[i] = given_begins[i];
        block_begins[i] = given_block_begins[i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const int listed_blocks = block_begins[MAX_SEQUENCES], given_tokens = begins[MAX_SEQUENCES];
    if (begins[0] || block_begins[0] < 0 || listed_blocks > MAX_BLOCKS || given_tokens > SLOTS) atomic_inc(&faults);
    EACH_SHARED(i, MAX_SEQUENCES) if (!is_possible(past_lens, begins, block_begins, i)) atomic_inc(&faults);
    EACH_SHARED(i, min(listed_blocks, MAX_BLOCKS)) if ((uint)blocks[i] >= SLOTS / BLOCK_SIZE) atomic_inc(&faults);
    barrier(CLK_LOCAL_MEM_FENCE);

    const int tokens = faults ? 0 : given_tokens;
    if (is_first && !faults) list_sequences(past_lens, begins, block_begins, table);
    EACH_SHARED(token, tokens) {
        const int i = sequence_of(begins, token), position = past_lens[i] + token - begins[i];
        const int slot = blocks[block_begins[i] + position / BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE;
        table->slots[token] = slot;
        atomic_xchg(&table->writers[slot], token);
    }
    barrier(CLK_GLOBAL_MEM_FENCE);

    // Of two tokens with one slot, only one can find itself there.
    EACH_SHARED(token, tokens) if (atomic_or(&table->writers[table->slots[token]], 0) != token) atomic_inc(&shared_slots);
    EACH_SHARED(i, faults ? 0 : table->sequence_count) list_tasks(table->sequences[i], table);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (is_first) table->tokens = faults || shared_slots ? INT_MAX : tokens;
}
