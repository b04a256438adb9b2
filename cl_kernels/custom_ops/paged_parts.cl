// Where the tiles (parts.cl) of a paged step's sequences lie.

#include "custom_ops/parts.cl"
#include "custom_ops/table.cl"

// Each sequence leaves room for a last tile of one row, so finding its tiles needs no running sum.
INLINE Span span_of(global const Table *table, int index) {
    Sequence sequence = table->sequences[index];
    Span span = {sequence.first_token, sequence.past, sequence.first_block, sequence.tokens};
    span.keys = sequence.past + sequence.tokens;
    span.first_tile = (sequence.first_token * GROUP + index * (ROWS - 1)) / ROWS;
    return span;
}
