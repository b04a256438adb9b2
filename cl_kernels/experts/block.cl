// A work-group's place in a grouped GEMM. x and out have a row for each pair, grouped by expert (groups.cl).
// The work-groups are [blocks, expert's columns / block_columns], the last axis first.

#include "experts/groups.cl"
#include "experts/stack.cl"

#define BLOCK_PARAMETERS Stack stack, global const int *scratch, int blocks_at

// Leaves the layer only the rows and outputs of this work-group's expert. Returns whether it has anything to do.
// Within an expert, work-groups that run together take the same columns, so that the weights are read once.
INLINE bool select_block(Layer *layer, BLOCK_PARAMETERS, int block_rows, int block_columns, Corner *first) {
    const Block block = ((global const Block *)(scratch + blocks_at))[get_group_id(1)];
    if (block.index * block_rows >= block.rows) return false;
    const uint down = CEIL_DIV(block.rows, block_rows), place = block.index * get_num_groups(0) + get_group_id(0);
    select_rows(layer, block.first_row, block.first_row, block.rows);
    first->row = place % down * block_rows;
    first->column = select_expert(layer, stack, block.expert) + place / down * block_columns;
    return has_column(layer, first->column);
}
