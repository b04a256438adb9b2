// A work-group's share of a grouped GEMM. x and out have a row for each pair, grouped by expert (groups.cl).

#include "experts/groups.cl"
#include "experts/stack.cl"

#define BLOCK_PARAMETERS Stack stack, global const int *scratch, int blocks_at

// One of [blocks, across] shares, where `across` is an expert's columns over a block's.
typedef struct {
    uint block, index, across;
} Spot;

// In a grid with a work-group for each, the last axis first.
INLINE Spot own_spot(void) {
    const Spot spot = {get_group_id(1), get_group_id(0), get_num_groups(0)};
    return spot;
}

// Leaves the layer only the rows and outputs of the spot's expert. Returns whether there is anything to do.
// Within an expert, work-groups that run together take the same columns, so that the weights are read once.
INLINE bool select_block(Layer *layer, BLOCK_PARAMETERS, Spot spot, int block_rows, int block_columns, Corner *first) {
    const Block block = ((global const Block *)(scratch + blocks_at))[spot.block];
    if (block.index * block_rows >= block.rows) return false;
    const uint down = CEIL_DIV(block.rows, block_rows), place = block.index * spot.across + spot.index;
    select_rows(layer, block.first_row, block.first_row, block.rows);
    first->row = place % down * block_rows;
    first->column = select_expert(layer, stack, block.expert) + place / down * block_columns;
    return has_column(layer, first->column);
}
