// A step's tasks and slots, as check_table.cl leaves them for every layer of one kind.

#include "custom_ops/tasks.cl"

TAKES(MAX_SEQUENCES, MAX_SEQUENCES >= 1);
TAKES(SLOTS, SLOTS >= 1);  // in a cache
TAKES(MAX_DECODE_TILES, MAX_DECODE_TILES >= 1);
TAKES(MAX_PREFILL_TILES, MAX_PREFILL_TILES >= 1);
TAKES(TEAMS, TEAMS >= 1);  // decode tasks that the device runs at once

// A sequence with at least one new token, and where its tasks are.
typedef struct {
    Sequence sequence;
    int first_tile;
    int first_part, parts;  // if it is short; each of its tiles has that many
} Listed;

typedef struct {
    int tokens;    // of all sequences; INT_MAX if the block table is wrong
    int has_past;  // whether any of them reads what an earlier step cached
    int part_count, decode_count, prefill_count, sequence_count;
    Task parts[MAX_DECODE_TILES + TEAMS], decode_tiles[MAX_DECODE_TILES], prefill_tiles[MAX_PREFILL_TILES];
    Listed sequences[MAX_SEQUENCES];
    int slots[SLOTS];    // of each new token
    int writers[SLOTS];  // of each slot that is written
} Table;

TAKES(TABLE_INTS, sizeof(Table) <= TABLE_INTS * sizeof(int));

// Rows past the sequences' tokens are padding.
INLINE bool is_valid(global const Table *table, int rows) { return table->tokens <= rows; }
