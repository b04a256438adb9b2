// The warpgroup of schedule_hopper.cl that copies: queries, keys and values, each through a ring of its own.
//
// Each of its four subgroups takes a quarter of a step's keys. With BULK, the copy engine moves a quarter
// that the item has all of (see the *_bulk.cl files). The rest goes piece by piece, padded with zeros.

#include "tile/copy_engine.cl"

#define ITEMS_KEPT 4  // the one being written, the one being computed, and those whose queries wait

typedef struct {
    OperandPiece queries[QUERY_STAGES][ROWS * Q_WIDTH];
    Piece keys[STAGES][KEYS * K_WIDTH], values[STAGES][KEYS * V_WIDTH];
    RowMap drafts[2];
    Item items[ITEMS_KEPT];  // they come with their queries: a load from the plan would queue behind the copies
    Signals query_ring[QUERY_STAGES], key_ring[STAGES], value_ring[STAGES];
} __attribute__((aligned(1024))) Workspace;

// An item without keys still takes one step, all of it masked.
INLINE int steps_of(const Item *item) { return max(step_count(item), 1); }

// Steps run from the last key to the first. With ALiBi the highest scores then come first.
INLINE int opening_key(const Item *item) { return first_key(item) + (steps_of(item) - 1) * KEYS; }

#define OWN_KEYS (KEYS * LANES / WARPGROUP)
#define OWN_STRIPS (OWN_KEYS / 16)

INLINE void publish(local Signals *signals) {
    if (ALIGNED) {
        arrive_after_copies(&signals->full);
    } else {  // some pieces were stored, not copied
        commit_copies();
        await_copies(0);
        async_fence();
        arrive(&signals->full);
    }
}

INLINE void copy_in_pieces(const Tensors *t, const Item *item, int first, const uint *places, bool is_value,
                           local Piece *panel) {
    EACH(strip, OWN_STRIPS) EACH(turn, 16 * SLICES / LANES) {
        const int slice = turn * LANES + lane(), key = first + 16 * strip + slice_row(slice);
        const uint place = PLACE_KEYS == 16 ? places[strip] : locate(t, item, key);
        if (is_value)
            stage_value(t, item, key, place, has_key(item, key), panel + 16 * strip * V_WIDTH, 0, slice);
        else
            stage_key(t, item, key, place, has_key(item, key), panel + 16 * strip * K_WIDTH, 0, slice);
    }
}

// This subgroup's keys or values, from key `first` on. `places` locates each strip.
INLINE void fill_stage(const Tensors *t, const Item *item, int first, const uint *places, bool is_value,
                       local Piece *panel, local Signals *signals) {
    if (BULK && first >= item->key_begin && first + OWN_KEYS <= item->key_end) {
        if (is_elected()) {
            expect_bytes(&signals->full, OWN_KEYS * (is_value ? V_WIDTH : K_WIDTH) * sizeof(Piece));
            copy_in_bulk(t, item, first, OWN_STRIPS, places, is_value, panel, &signals->full);
        }
    } else if (is_value || first < item->key_end) {  // a masked score may come from any old key
        copy_in_pieces(t, item, first, places, is_value, panel);
    }
    publish(signals);
}

INLINE void fill_queries(const Tensors *t, global const Item *planned, const Item *item, local Workspace *space,
                         uint use) {
    await_free(space->query_ring, QUERY_STAGES, use);
    if (work_item() == 0) copy_async(&space->items[use % ITEMS_KEPT], planned, sizeof(Item), true);
    PRAGMA(unroll 4) for (int row = 0; row < ROWS; row += WARPGROUP / VECTOR_SLICES)
        stage_queries(t, item, space->queries[use % QUERY_STAGES], row, work_item());
    publish(&space->query_ring[use % QUERY_STAGES]);
}

INLINE void warm_queries(const Tensors *t, const Item *item) {
    global const ELEMENT *vector = t->query + row_start(t->settings.query, item, work_item());
    EACH(line, CEIL_DIV(K_HEAD_SIZE, 64)) warm_line(vector + 64 * line);
}

INLINE void supply_items(const Tensors *t, global const Item *items, int count, local Workspace *space) {
    const int own = uniform(subgroup()) * OWN_KEYS;
    uint use = 0;
    if (BULK) begin_bulk(t);
    publish(space->value_ring);  // values are used a step after their keys, so the first step gets none
    Item next = items[0];
    for (int index = 0; index < count; index++) {
        const Item item = next;
        next = items[min(index + 1, count - 1)];
        for (int key = opening_key(&item); key >= first_key(&item); key -= KEYS) {
            uint places[OWN_STRIPS];
            EACH(strip, OWN_STRIPS) places[strip] = locate(t, &item, max(key + own + 16 * strip, item.key_begin));
            await_free(space->key_ring, STAGES, use);
            fill_stage(t, &item, key + own, places, false, space->keys[use % STAGES] + own * K_WIDTH,
                       &space->key_ring[use % STAGES]);
            if (key == opening_key(&item)) {
                fill_queries(t, items + index, &item, space, index);
                warm_queries(t, &next);
            }
            await_free(space->value_ring, STAGES, ++use);
            fill_stage(t, &item, key + own, places, true, space->values[use % STAGES] + own * V_WIDTH,
                       &space->value_ring[use % STAGES]);
        }
    }
    commit_copies();
    await_copies(0);
}
