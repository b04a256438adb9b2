// Items without a plan: no host code runs between a model's layers, so each work-group works out its own.
//
// A tile is ROWS of a sequence's rows (item.cl). The keys of each tile and KV head are divided among the
// same number of parts, one for each work-group, and the following op reduces them.
//
//   parts     [tiles * KV_HEADS, parts of each, WORK_GROUP, any], used as a flat list of results.cl's parts
//   per_head  [2, heads]: ALiBi slopes, then sinks

#include "custom_ops/ports.cl"
#include "attention/results.cl"

TAKES(KV_HEADS, KV_HEADS >= 1);
TAKES_FLAG(SINKS);
TAKES_FLAG(CAUSAL);  // this and the rest are item.cl's Settings
TAKES(WINDOW, WINDOW >= 1);
TAKES(SCORE_FACTOR, sizeof(SCORE_FACTOR) == sizeof(float));
TAKES(UNIT, sizeof(UNIT) == sizeof(float));

typedef struct {
    int origin, past, first_block;  // as in Item
    int queries, keys;
    int first_tile;
} Span;

INLINE Item tile_item(Span span, int tile, int kv_head, int parts) {
    Item item = {.origin = span.origin, .past = span.past, .first_block = span.first_block, .kv_head = kv_head};
    item.first_row = (tile - span.first_tile) * ROWS;
    item.rows = min(span.queries * GROUP - item.first_row, ROWS);
    item.first_part = (tile * KV_HEADS + kv_head) * parts;
    item.parts = parts;
    return item;
}

INLINE int own_tile(void) { return get_group_id(2) / KV_HEADS; }

// This work-group's item. It has no rows if the tile is spare, and no keys if the parts before it took all.
INLINE Item own_item(Span span) {
    Item item = tile_item(span, own_tile(), get_group_id(2) % KV_HEADS, get_num_groups(1));
    if (item.rows <= 0) return item;
    int begin = max(position_of(&item, 0) + 1 - WINDOW, 0) & ~15;
    int end = CAUSAL ? min(position_of(&item, ROWS) + 1, span.keys) : span.keys;
    int share = ROUND_UP(CEIL_DIV(end - begin, item.parts), KEYS), part = get_group_id(1);
    item.part = item.first_part + part;
    item.key_begin = begin + part * share;
    item.key_end = clamp(end, item.key_begin, item.key_begin + share);
    if (item.key_begin == item.key_end) item.key_begin = item.key_end = 0;
    return item;
}

INLINE Tensors shared_tensors(global const float *per_head, global const float *parts) {
    Tensors t = {.slopes = per_head, .parts = (global float *)parts};
    if (SINKS) t.sinks = per_head + KV_HEADS * GROUP;
    t.settings.score_factor = SCORE_FACTOR;
    t.settings.unit = UNIT;
    t.settings.causal = CAUSAL;
    t.settings.window = WINDOW;
    return t;
}

// In a reduction, a work-item has one cell of the output. The last few work-items have none.
typedef struct {
    int origin, head, token, column;
} Cell;

INLINE Cell own_cell(int tokens) {
    size_t id = get_global_id(0), row = id / ROW_CELLS;
    Cell cell = {row / tokens / (KV_HEADS * GROUP), row / tokens % (KV_HEADS * GROUP), row % tokens};
    cell.column = id % ROW_CELLS * 8;
    return cell;
}

INLINE void reduce_cell(const Tensors *t, Span span, int token, Cell cell, int parts) {
    int row = token * GROUP + cell.head % GROUP;
    Item item = tile_item(span, span.first_tile + row / ROWS, cell.head / GROUP, parts);
    write_output(t, &item, row % ROWS, cell.column, merge_parts(t, &item, row % ROWS, cell.column, 0, 1));
}
