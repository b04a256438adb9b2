// A step's sequences, as check_table.cl leaves them for every layer. Each has at least one new token.

#include "custom_ops/ports.cl"
#include "include/defines.cl"

TAKES(MAX_SEQUENCES, MAX_SEQUENCES >= 1);
TAKES(BLOCK_SIZE, IS_POWER_OF_2(BLOCK_SIZE));

typedef struct {
    int first_token, tokens, past, first_block;
} Sequence;

typedef struct {
    int count;
    int tokens;    // of all sequences; INT_MAX if the block table is wrong
    int has_past;  // whether any of them reads what an earlier step cached
    Sequence sequences[MAX_SEQUENCES];
} Table;

// Rows past the sequences' tokens are padding.
INLINE bool is_valid(global const Table *table, int rows) { return table->tokens <= rows; }

INLINE int sequence_of(global const Table *table, int token) {
    int index = 0;
    while (index + 1 < table->count && table->sequences[index + 1].first_token <= token) index++;
    return index;
}

INLINE int slot_at(Sequence sequence, global const int *blocks, int position) {
    return blocks[sequence.first_block + position / BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE;
}

// Where a new token is written.
INLINE int token_slot(global const Table *table, global const int *blocks, int token) {
    const Sequence sequence = table->sequences[sequence_of(table, token)];
    return slot_at(sequence, blocks, sequence.past + token - sequence.first_token);
}
