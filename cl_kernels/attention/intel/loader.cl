// What the two loaders share. They bring a step's keys and values to a subgroup, as squares (tile/squares.cl).
//
// A page is the keys, or the values, of 16 tokens in one KV head. A half page is the upper or the lower half of each
// of its squares. A fetched square has the codes of PACK tiles. paged_attention.cl and sdpa_opt.cl define:
//
//   uint              locate(t, item, key)                                   the place of the page that starts there
//   void              prefetch_share(t, item, place, is_value, share, shares)
//   HalfPage          open_half(t, item, key, place, is_value, h)
//   EightRows         fetch_words(&page, is_value, square)
//   EightRowsOfFloats decode(&page, is_value, words, part)                   if QUANTISED
//
// From these, direct_loader.cl and staged_loader.cl make the following. Stages is their local memory.
//
//   void      start_loading(t, item, stages)                before an item's first step
//   Fetched   begin_step(t, item, step)                     starts to bring a later step's
//   void      end_step(item, stages, step, &fetched, masked)
//   Source    open_page(t, item, stages, step, tile, is_value)
//   EightRows load_words(&source, is_value, first, h)       half h of LOADED_TILES tiles
//   Right     right_of(&source, is_value, words, h, part)   one of those, ready to multiply

#include "attention/item.cl"

TAKES(ROW_GROUPS, ROW_GROUPS * ROW_TILES * TILE_ROWS == ROWS);
TAKES(KEY_GROUPS, KEY_GROUPS * KEY_TILES * 16 == KEYS);
TAKES(VALUE_GROUPS, VALUE_GROUPS * ROW_GROUPS * KEY_GROUPS * LANES == WORK_GROUP);

#define DEPTH_TILES ROUND_UP(K_TILES, PACK)
#define WIDTH_TILES ROUND_UP(V_TILES, PACK)
#define SHARERS (ROW_GROUPS * VALUE_GROUPS)  // subgroups that need the same keys
#define STEPS_TOGETHER (KEY_GROUPS == 1)     // whether all subgroups take the same steps

INLINE uint own_subgroup(const Item *item) { return subgroup() + OPAQUE_ZERO(item->past); }
INLINE uint key_group(const Item *item) { return own_subgroup(item) % KEY_GROUPS; }
INLINE uint sharer(const Item *item) { return own_subgroup(item) / KEY_GROUPS % SHARERS; }

INLINE int own_key(const Item *item, int step, int tile) {
    return first_key(item) + step * KEYS + 16 * (key_group(item) * KEY_TILES + tile);
}
