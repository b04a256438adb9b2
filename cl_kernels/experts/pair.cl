// The product of one pair (choices.cl) with its expert (stack.cl), by the GEMV of linear/ that precedes this file.
// The work-groups are [tokens, top_k, expert's columns / COLUMNS], the last axis first.
//
//   x    a row for each token, or for each pair if `x_by_pair`
//   out  a row for each pair

#include "experts/choices.cl"
#include "experts/stack.cl"

INLINE void multiply_pair(Layer *layer, local Workspace *space, Stack stack, int x_by_pair, CHOICE_PARAMETERS) {
    const int token = get_group_id(2), choice = get_group_id(1), pair = token * choices.top_k + choice;
    const int expert = CHOSEN_ID(token, choice);
    if (!IS_EXPERT(expert)) return;
    const int column = select_expert(layer, stack, expert) + get_group_id(0) * COLUMNS;
    select_rows(layer, x_by_pair ? pair : token, pair, 1);
    if (has_column(layer, column)) multiply_columns(layer, space, column);
}
