// One item of a plan (see planner.py), and the tensors that it reads and writes.
//
// The GROUP query heads that share a KV head are packed into rows: row r of a sequence is token r / GROUP
// and head r % GROUP of the group. An item is up to ROWS such rows against a range of keys.

#include "include/defines.cl"
#include "tile/tile.cl"

TAKES_TYPE(ELEMENT);  // of queries and results
TAKES(K_HEAD_SIZE, K_HEAD_SIZE >= 1);
TAKES(V_HEAD_SIZE, V_HEAD_SIZE >= 1);
TAKES_FLAG(DENSE);    // whether keys and values are tensors, and not a cache
TAKES_FLAG(V_IN_K);   // whether a value is the start of its key
TAKES(GROUP, GROUP >= 1);
TAKES(ROWS, ROWS % TILE_ROWS == 0);
TAKES(KEYS, KEYS % 16 == 0);  // in a step
// ALIGNED tells whether all vectors consist of whole pieces. For a custom op it is no constant expression.

#define K_TILES CEIL_DIV(K_HEAD_SIZE, 16)
#define V_TILES CEIL_DIV(V_HEAD_SIZE, 16)
#define Q_WIDTH ROUND_UP(2 * K_TILES, 8)
#define K_WIDTH (DENSE ? Q_WIDTH : CEIL_DIV(2 * K_TILES, PACK))
#define V_WIDTH (DENSE ? ROUND_UP(2 * V_TILES, 8) : V_IN_K ? K_WIDTH : CEIL_DIV(2 * V_TILES, PACK))

typedef struct __attribute__((aligned(16))) {
    int origin;                // paged: the sequence's first token; dense: its batch index
    int past;                  // position of the sequence's first query
    int first_block;           // where its blocks start in the block list
    int first_row, rows;
    int kv_head;
    int key_begin, key_end;
    int part;                  // where the partial result goes; -1 if the item has all of its rows' keys
    int first_part, parts;     // all partial results of these rows
    int sequence;              // for people who inspect a plan
} Item;

// Where a [origin, head, token] vector starts, in elements.
typedef struct {
    long offset, origin, head, token;
} Layout;

typedef struct {
    Layout query, out, lse, key, value, mask;
    long mask_key;             // the mask's stride along the keys
    float score_factor, unit;  // see scoring.cl
    int causal, window;
    int begins_at, items_at, counters_at, blocks_at;  // sections of the plan, in ints
    int team_size, parts_per_member;
    int plan_lines;            // of 128 bytes
    int unused;                // NVIDIA's compiler copies a struct with padding byte by byte, and then spills
} Settings;

typedef struct {
    global int *plan;
    global const int *blocks;            // the plan again, a block table, or the maps of hopper/sdpa_opt.cl
    global const ELEMENT *query;
    global const uchar *keys, *values;
    global const uchar *mask;
    global const float *slopes, *sinks;  // sinks may be null
    global ELEMENT *out;
    global float *lse;                   // may be null
    global float *parts;
    Settings settings;
} Tensors;

// Every entry point takes these.
#define TENSOR_PARAMETERS                                                                              \
    global int *plan, global const int *blocks, global const ELEMENT *query, global const uchar *keys, \
    global const uchar *values, global const uchar *mask, global const float *slopes,                  \
    global const float *sinks, global ELEMENT *out, global float *lse, global float *parts, Settings settings
#define TENSORS {plan, blocks, query, keys, values, mask, slopes, sinks, out, lse, parts, settings}

// Workers come in teams. A team's items are those from first_item(its id) to first_item(its id + 1), and
// each member does them for the next KV head, with parts of its own.
INLINE int team_of(const Tensors *t, uint worker) { return worker / t->settings.team_size; }
INLINE int first_item(const Tensors *t, int team) { return t->plan[t->settings.begins_at + team]; }
INLINE global const Item *planned_items(const Tensors *t) {
    return (global const Item *)(t->plan + t->settings.items_at);
}

INLINE Item item_at(const Tensors *t, uint worker, int index) {
    Item item = planned_items(t)[index];
    int member = worker % t->settings.team_size;
    item.kv_head += member;
    item.first_part += member * t->settings.parts_per_member;
    if (item.part >= 0) item.part += member * t->settings.parts_per_member;
    return item;
}

// Steps start at a multiple of 16, so that they line up with the cache's tiles.
INLINE int first_key(const Item *item) { return item->key_begin & ~15; }
INLINE int step_count(const Item *item) { return CEIL_DIV(item->key_end - first_key(item), KEYS); }
INLINE bool has_key(const Item *item, int key) { return key >= item->key_begin && key < item->key_end; }

// Rows past the item's last one stand in for it, so that every address is valid.
INLINE uint packed_row(const Item *item, int row) { return item->first_row + min(row, item->rows - 1); }
INLINE int token_of(const Item *item, int row) { return packed_row(item, row) / GROUP; }
INLINE int head_of(const Item *item, int row) { return item->kv_head * GROUP + packed_row(item, row) % GROUP; }
INLINE int position_of(const Item *item, int row) { return item->past + token_of(item, row); }

INLINE long vector_start(Layout layout, int origin, int head, int token) {
    return layout.offset + origin * layout.origin + head * layout.head + token * layout.token;
}

INLINE long row_start(Layout layout, const Item *item, int row) {
    return vector_start(layout, item->origin, head_of(item, row), token_of(item, row));
}
