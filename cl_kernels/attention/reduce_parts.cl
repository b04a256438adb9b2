// The reduction of results.cl as a launch of its own, for kernels without FOLD_REDUCTION.

#include "attention/results.cl"

// A work-item for each cell, for each worker of the plan.
// Split rows begin as some worker's last item.
kernel void reduce_parts(TENSOR_PARAMETERS) {
    const Tensors t = TENSORS;
    int cell = get_global_id(0), worker = get_global_id(1), team = team_of(&t, worker);
    if (first_item(&t, team) == first_item(&t, team + 1)) return;
    Item item = item_at(&t, worker, first_item(&t, team + 1) - 1);
    int row = cell / ROW_CELLS, column = cell % ROW_CELLS * 8;
    if (item.part >= 0 && item.part == item.first_part && row < item.rows)
        write_output(&t, &item, row, column, merge_parts(&t, &item, row, column, 0, 1));
}
