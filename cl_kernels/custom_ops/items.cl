// From a custom op's task (tasks.cl) to what the attention kernels take (attention/item.cl).
//
//   parts     a flat list of attention/results.cl's parts; its shape only gives the decode op's work size
//   per_head  [2, heads]: ALiBi slopes, then sinks
//
// Both are floats in ports of i32, which the plugin leaves alone when it runs a model in f16.

#include "custom_ops/tasks.cl"
#include "attention/results.cl"

TAKES(PART_ROWS, PART_ROWS == DECODE_ROWS);
TAKES_FLAG(SINKS);
TAKES(SCORE_FACTOR, sizeof(SCORE_FACTOR) == sizeof(float));  // these two are in Settings
TAKES(UNIT, sizeof(UNIT) == sizeof(float));
HOLDS_ELEMENTS(INPUT0);

// Neighbouring work-groups do one task, each for another KV head.
INLINE int own_task(void) { return get_group_id(0) / KV_HEADS; }
INLINE int launched_tasks(void) { return get_num_groups(0) / KV_HEADS; }

INLINE Item own_item(Task task) {
    Item item = {.origin = task.origin, .past = task.past, .first_block = task.first_block,
                 .first_row = task.first_row, .rows = task.rows, .kv_head = get_group_id(0) % KV_HEADS,
                 .key_begin = task.key_begin, .key_end = task.key_end, .parts = task.parts};
    item.first_part = task.first_part * KV_HEADS + item.kv_head * task.parts;
    item.part = task.part < 0 ? -1 : item.first_part + task.part;
    return item;
}

INLINE Tensors shared_tensors(global const ELEMENT *query, global const uchar *keys, global const uchar *values,
                              global const float *per_head, global const float *parts) {
    Tensors t = {.query = query, .keys = keys, .values = values, .slopes = per_head, .parts = (global float *)parts};
    if (SINKS) t.sinks = per_head + KV_HEADS * GROUP;
    t.settings.query = (Layout)LAYOUT(INPUT0, DENSE ? 2 : 0);
    t.settings.out = (Layout)LAYOUT(OUTPUT0, DENSE ? 2 : 0);
    t.settings.score_factor = SCORE_FACTOR;
    t.settings.unit = UNIT;
    t.settings.causal = CAUSAL;
    t.settings.window = WINDOW;
    return t;
}

// Merges the parts that the decode op left for a tile, and writes its rows.
INLINE void reduce_tile(const Tensors *t, Task tile) {
    const Item item = own_item(tile);
    _Pragma("nounroll") SHARED(cell, item.rows * ROW_CELLS) {
        const int row = cell / ROW_CELLS, column = cell % ROW_CELLS * 8;
        write_output(t, &item, row, column, merge_parts(t, &item, row, column, 0, 1));
    }
}
