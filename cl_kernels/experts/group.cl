// Makes the tables of groups.cl, with blocks for both products. They lie in `scratch`, at the given words.
//
// A work-group does one expert. Its rows go to its work-items in turn, and each gives its own to its pairs in
// their order. Nothing is atomic, so the rows are the same in every run.

#include "experts/groups.cl"

TAKES(WORK_GROUP, WORK_GROUP >= 1);

#define EACH_OWN_PAIR(token, choice)                                               \
    for (int token = get_local_id(0); token < choices.tokens; token += WORK_GROUP) \
        for (int choice = 0; choice < choices.top_k; choice++)

// The last expert's gap reaches the table's end, even if some pairs stand for no choice.
INLINE void write_blocks(global int *table, int block_rows, Choices choices, int lower_pairs, Block block) {
    const int next = block.expert + 1, pairs = choices.tokens * choices.top_k;
    const int first = first_run(block.expert, lower_pairs, block_rows);
    const int end = first_run(next, next < choices.experts ? lower_pairs + block.rows : pairs, block_rows);
    for (block.index = get_local_id(0); first + block.index < end; block.index += WORK_GROUP)
        ((global Block *)table)[first + block.index] = block;
}

kernel __attribute__((reqd_work_group_size(WORK_GROUP, 1, 1))) void group_pairs(
    CHOICE_PARAMETERS, global int *scratch, int pair_rows_at, int up_blocks_at, int up_block_rows, int down_blocks_at,
    int down_block_rows) {
    local int lower_counts[WORK_GROUP], own_counts[WORK_GROUP];
    const int expert = get_group_id(0), item = get_local_id(0);
    int lower = 0, own = 0;
    EACH_OWN_PAIR(token, choice) {
        const int id = CHOSEN_ID(token, choice);
        lower += (uint)id < (uint)expert;
        own += id == expert;
    }
    lower_counts[item] = lower;
    own_counts[item] = own;
    barrier(CLK_LOCAL_MEM_FENCE);

    int lower_pairs = 0, rows = 0, earlier_rows = 0;
    for (int each = 0; each < WORK_GROUP; each++) {
        lower_pairs += lower_counts[each];
        rows += own_counts[each];
        earlier_rows += each < item ? own_counts[each] : 0;
    }
    const Block block = {expert, first_run(expert, lower_pairs, ROW_MULTIPLE) * ROW_MULTIPLE, rows, 0};
    write_blocks(scratch + up_blocks_at, up_block_rows, choices, lower_pairs, block);
    write_blocks(scratch + down_blocks_at, down_block_rows, choices, lower_pairs, block);
    int row = block.first_row + earlier_rows;
    EACH_OWN_PAIR(token, choice)
        if (CHOSEN_ID(token, choice) == expert) scratch[pair_rows_at + token * choices.top_k + choice] = row++;
}
