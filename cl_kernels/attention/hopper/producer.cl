// The producer warpgroup. It copies queries through one ring of stages, and through another each step's keys
// together with the values of the step before. If V_IN_K, those are the keys in the stage before.
//
// Each of its four subgroups has a share of a step's keys (loader.cl). The copy engine moves a share that the
// item has all of. The others go piece by piece, padded with zeros.

#include "attention/hopper/loader.cl"

TAKES(STAGES, STAGES >= 2);                                   // of keys and values
TAKES(QUERY_STAGES, QUERY_STAGES == 1 || QUERY_STAGES == 2);  // with two, the next item's arrive early

#define ITEMS_KEPT 4  // the one being written, the one being computed, and those whose queries wait
#define ROWS_AT_ONCE (WARPGROUP / VECTOR_SLICES)  // of the queries

typedef struct {
    OperandPiece queries[QUERY_STAGES][ROWS * Q_WIDTH];
    Piece keys[STAGES][KEYS * K_WIDTH], values[STAGES][V_IN_K ? 1 : KEYS * V_WIDTH];
    Item items[ITEMS_KEPT];  // they come with their queries: a load from the plan would queue behind the copies
    Signals query_ring[QUERY_STAGES], ring[STAGES];
} __attribute__((aligned(1024))) Workspace;

INLINE int count_items(const Tensors *t) { return first_item(t, get_group_id(0) + 1) - first_item(t, get_group_id(0)); }

// An item without keys still takes one step, all of it masked.
INLINE int steps_of(const Item *item) { return max(step_count(item), 1); }

// Steps run from the last key to the first. With ALiBi the highest scores then come first.
INLINE int opening_key(const Item *item) { return first_key(item) + (steps_of(item) - 1) * KEYS; }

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

typedef struct {
    Item item;
    int first;  // key
    Places places;
} Share;

INLINE void copy_in_pieces(const Tensors *t, Share share, bool is_value, local Piece *panel) {
    const Item *item = &share.item;
    int first_slice = lane();
    // This is rare beside bulk copies, so the compiler must not work its addresses out beforehand.
    if (BULK) asm volatile("" : "+r"(share.item.origin), "+r"(share.item.kv_head), "+r"(first_slice));
    EACH(tile, OWN_TILES) EACH(turn, 16 * SLICES / LANES) {
        const int slice = turn * LANES + (first_slice & 31), key = share.first + 16 * tile + slice_row(slice);
        const uint place = place_of(t, item, &share.places, tile, key);
        if (is_value)
            stage_value(t, item, key, place, has_key(item, key), panel + 16 * tile * V_WIDTH, 0, slice);
        else
            stage_key(t, item, key, place, has_key(item, key), panel + 16 * tile * K_WIDTH, 0, slice);
    }
}

INLINE void copy_share(const Tensors *t, const Share *share, bool is_value, bool bulk, local Piece *panel,
                       local Signal *full) {
    const Item *item = &share->item;
    const int pieces = OWN_KEYS * (is_value ? V_WIDTH : K_WIDTH);
    if (bulk & (share->first >= item->key_begin) & (share->first + OWN_KEYS <= item->key_end)) {
        if (is_elected()) {
            expect_bytes(full, pieces * sizeof(Piece));
            copy_in_bulk(t, item, share->first, &share->places, is_value, panel, full);
        }
    } else if (share->first < item->key_end) {
        copy_in_pieces(t, *share, is_value, panel);
    } else if (is_value || V_IN_K) {  // zeros; a masked score may come from any old key
        EACH(turn, pieces / LANES) copy_piece(panel + lane() + turn * LANES, t->values, false);
    }
}

// Shares are located before the wait, so that their copies start at once.
// The first stage has no values, and the last no keys.
INLINE void fill_stage(const Tensors *t, const Share *keys, const Share *values, bool has_keys, bool bulk,
                       local Workspace *space, int own, uint step) {
    local Signals *signals = &space->ring[step % STAGES];
    await_free(space->ring, STAGES, step);
    if (has_keys) copy_share(t, keys, false, bulk, space->keys[step % STAGES] + own * K_WIDTH, &signals->full);
    if (!V_IN_K && step > 0)
        copy_share(t, values, true, bulk, space->values[step % STAGES] + own * V_WIDTH, &signals->full);
    publish(signals);
}

// The same, for a share that is whole and follows a whole one. Most are, and a loop of their own spares a third of
// the instructions, which would compete with the softmax.
INLINE void fill_whole_stage(const Tensors *t, const Share *keys, const Share *values, local Workspace *space,
                             int own, uint step) {
    local Signal *full = &space->ring[step % STAGES].full;
    local Piece *key_panel = space->keys[step % STAGES], *value_panel = space->values[step % STAGES];
    await_free(space->ring, STAGES, step);
    if (is_elected()) {
        expect_bytes(full, OWN_KEYS * (K_WIDTH + (V_IN_K ? 0 : V_WIDTH)) * sizeof(Piece));
        copy_in_bulk(t, &keys->item, keys->first, &keys->places, false, key_panel + own * K_WIDTH, full);
        if (!V_IN_K)
            copy_in_bulk(t, &keys->item, keys->first + KEYS, &values->places, true, value_panel + own * V_WIDTH, full);
    }
    arrive(full);
}

INLINE void fill_queries(const Tensors *t, global const Item *planned, const Item *item, local Workspace *space,
                         uint use) {
    await_free(space->query_ring, QUERY_STAGES, use);
    if (work_item() == 0) copy_async(&space->items[use % ITEMS_KEPT], planned, sizeof(Item), true);
    PRAGMA(unroll 4) for (int row = 0; row < ROWS; row += ROWS_AT_ONCE)
        stage_queries(t, item, space->queries[use % QUERY_STAGES], row, work_item());
    publish(&space->query_ring[use % QUERY_STAGES]);
}

INLINE void prefetch_queries(const Tensors *t, const Item *item) {
    global const ELEMENT *vector = t->query + row_start(t->settings.query, item, work_item());
    EACH(line, CEIL_DIV(K_HEAD_SIZE, 64)) warm_line(vector + 64 * line);
}

INLINE void produce_items(const Tensors *t, local Workspace *space) {
    global const Item *items = planned_items(t) + first_item(t, get_group_id(0));
    const int count = count_items(t);  // anew: what the warpgroups share, they would all have to spill
    const int own = uniform(subgroup()) * OWN_KEYS;
    Item next = items[0];
    const bool bulk = BULK && begin_bulk(t);
    Share before = {next};
    uint step = 0;
    for (int index = 0; index < count; index++) {
        const Item item = next;
        next = items[min(index + 1, count - 1)];
        for (int key = opening_key(&item); key >= first_key(&item); key -= KEYS, step++) {
            const Share share = {item, key + own, locate_keys(t, &item, key + own, false)};
            const bool opens = key == opening_key(&item);
            // A lone stage of queries is free only after the last step, and the keys should not wait for that.
            if (opens && QUERY_STAGES > 1) fill_queries(t, items + index, &item, space, index);
            fill_stage(t, &share, &before, true, bulk, space, own, step);
            if (opens && QUERY_STAGES == 1) fill_queries(t, items + index, &item, space, index);
            if (opens) prefetch_queries(t, &next);
            before = share;
            if (!bulk || share.first + OWN_KEYS > item.key_end) continue;
            PRAGMA(unroll 1) while (key - KEYS >= item.key_begin) {
                key -= KEYS;
                const Share whole = {item, key + own, locate_keys(t, &item, key + own, true)};
                fill_whole_stage(t, &whole, &before, space, own, ++step);
                before = whole;
            }
        }
    }
    fill_stage(t, &before, &before, false, bulk, space, own, step);
    commit_copies();
    await_copies(0);
}
