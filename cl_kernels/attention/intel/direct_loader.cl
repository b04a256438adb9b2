// The loader with which each subgroup fetches what it multiplies, straight into its registers. Nobody waits for
// another. Subgroups that need the same keys divide the work of prefetching them.

#include "attention/intel/loader.cl"

TAKES(PREFETCH_STEPS, PREFETCH_STEPS >= 0);  // by how many steps a prefetch comes before the use; 0 for none

#define LOADED_TILES PACK
#define PAGE_SHARES MAX(SHARERS / KEY_TILES, 1)

typedef int Stages, Fetched;  // it needs neither

INLINE void prefetch_step(const Tensors *t, const Item *item, int step) {
    if (PREFETCH_STEPS) EACH(turn, CEIL_DIV(KEY_TILES, SHARERS)) {
        const uint task = turn * SHARERS + sharer(item), place = locate(t, item, own_key(item, step, task % KEY_TILES));
        EACH(is_value, 2) prefetch_share(t, item, place, is_value, task / KEY_TILES, PAGE_SHARES);
    }
}

INLINE void start_loading(const Tensors *t, const Item *item, local Stages *stages) {
    EACH(step, PREFETCH_STEPS) prefetch_step(t, item, step);
}

INLINE Fetched begin_step(const Tensors *t, const Item *item, int step) {
    prefetch_step(t, item, step + PREFETCH_STEPS);
    return 0;
}

INLINE void end_step(const Item *item, local Stages *stages, int step, const Fetched *fetched, bool masked) {
    if (masked && STEPS_TOGETHER) barrier(CLK_LOCAL_MEM_FENCE);  // or idle subgroups would prefetch too far ahead
}

typedef struct {
    HalfPage halves[2];
} Source;

INLINE Source open_page(const Tensors *t, const Item *item, local Stages *stages, int step, int tile, bool is_value) {
    const int key = own_key(item, step, tile);
    const uint place = locate(t, item, key);
    Source source;
    EACH(h, 2) source.halves[h] = open_half(t, item, key, place, is_value, h);
    return source;
}

INLINE EightRows load_words(const Source *source, bool is_value, uint first, int h) {
    return fetch_words(&source->halves[h], is_value, first / PACK);
}

INLINE Right right_of(const Source *source, bool is_value, EightRows words, int h, int part) {
    return QUANTISED ? floats_to_right(decode(&source->halves[h], is_value, words, part)) : to_right(words);
}
