// How supply_hopper.cl copies whole strips of the cache. A strip is a panel already, so it is one copy.

#include "attention/paged_attention.cl"
#include "tile/copy_engine.cl"

INLINE void prepare_bulk(const Tensors *t, local RowMap *drafts) {}
INLINE void begin_bulk(const Tensors *t) {}

// `strips` strips from `key` on. `blocks` has the block of each.
INLINE void copy_in_bulk(const Tensors *t, const Item *item, int key, int strips, const uint *blocks, bool is_value,
                         local Piece *panel, local Signal *signal) {
    const int width = is_value ? V_WIDTH : K_WIDTH;
    global const uchar *cache = is_value ? t->values : t->keys;
    EACH(strip, strips) {
        ulong start = strip_start(width, slot_of(blocks[strip], key + 16 * strip), item->kv_head);
        copy_bytes(panel + 16 * strip * width, cache + start, STRIP_BYTES(width), signal);
    }
}
