// Dividing attention among work-groups. No host code runs between a model's layers, so the device does it.
//
// A sequence with up to SHORT_TOKENS new tokens is short. Its rows (attention/item.cl) go to the decode op, in tiles
// of DECODE_ROWS whose keys are divided into parts. The rows of a long one go to the prefill op, in tiles of
// PREFILL_ROWS with all their keys. A task is such a part or tile, and a work-group does it for one KV head.

#include "custom_ops/ports.cl"

TAKES(KV_HEADS, KV_HEADS >= 1);
TAKES(GROUP, GROUP >= 1);
TAKES(SHORT_TOKENS, SHORT_TOKENS >= 1);
TAKES(DECODE_ROWS, DECODE_ROWS >= 1);
TAKES(DECODE_KEYS, DECODE_KEYS % 16 == 0);  // in a step
TAKES(PREFILL_ROWS, PREFILL_ROWS >= 1);
TAKES_FLAG(CAUSAL);
TAKES(WINDOW, WINDOW >= 1);

typedef struct {
    int origin, past, first_block;  // as in Item
    int tokens, keys;
} Sequence;

typedef struct __attribute__((aligned(16))) {
    int origin, past, first_block, first_row, rows, key_begin, key_end;  // as in Item
    int first_part, parts;                                               // of its tile, counted in one KV head
    int part;                                                            // which of those; -1 for a whole tile
} Task;

INLINE bool is_short(Sequence sequence) { return sequence.tokens <= SHORT_TOKENS; }
INLINE int tile_rows(Sequence sequence) { return is_short(sequence) ? DECODE_ROWS : PREFILL_ROWS; }
INLINE int tile_count(Sequence sequence) { return CEIL_DIV(sequence.tokens * GROUP, tile_rows(sequence)); }

// A tile, with the keys that its rows see.
INLINE Task whole_tile(Sequence sequence, int tile) {
    Task task = {sequence.origin, sequence.past, sequence.first_block, tile * tile_rows(sequence), .part = -1};
    task.rows = min(sequence.tokens * GROUP - task.first_row, tile_rows(sequence));
    const int after_last = sequence.past + CEIL_DIV(task.first_row + task.rows, GROUP);
    task.key_begin = max(sequence.past + task.first_row / GROUP + 1 - WINDOW, 0);
    task.key_end = CAUSAL ? min(after_last, sequence.keys) : sequence.keys;
    return task;
}

// Under a causal mask a later tile has more keys. Started first, it leaves the small ones to level the loads.
INLINE Task prefill_tile(Sequence sequence, int turn) { return whole_tile(sequence, tile_count(sequence) - 1 - turn); }

INLINE Task decode_tile(Sequence sequence, int tile, int first_part, int parts) {
    Task task = whole_tile(sequence, tile);
    task.first_part = first_part;
    task.parts = parts;
    return task;
}

// An equal share of a tile's steps. It has no keys if the parts before it took all.
INLINE Task part_of(Task tile, int part) {
    const int start = tile.key_begin & ~15, share = ROUND_UP(CEIL_DIV(tile.key_end - start, tile.parts), DECODE_KEYS);
    Task task = tile;
    task.part = part;
    task.key_begin = max(start + part * share, tile.key_begin);
    task.key_end = min(start + (part + 1) * share, tile.key_end);
    if (task.key_begin >= task.key_end) task.key_begin = task.key_end = 0;
    return task;
}
