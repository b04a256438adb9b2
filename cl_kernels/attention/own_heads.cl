// With OWN_HEADS, a decode step needs no launch before attention: each item prepares its own heads (heads.cl).
//
// Every part of a split job makes the queries for itself, in its worker's place in their buffer. The part that has the
// new key stores it, and no other item reads it.

#include "attention/item.cl"

TAKES_FLAG(OWN_HEADS);

#if OWN_HEADS
#define OWN_HEAD_PARAMETERS , HEAD_PARAMETERS

// Returns where the item finds its queries. In other steps the kernel is given no heads, and they are ready.
INLINE global const ELEMENT *prepare_item(const Tensors *t, const Item *item, const NewHeads *heads) {
    const long worker = get_group_id(0);
    barrier(CLK_GLOBAL_MEM_FENCE);  // the last item has read its queries
    if (heads->query) {
        const int slot = item->key_end > item->past ? t->plan[item->origin] : -1;
        // The sign is zero. It keeps compilers from working out addresses once, and holding them while keys stream by.
        const int first = work_item() + ((uint)item->past >> 31);
        _Pragma("nounroll") for (int task = first; task < HEAD_TASKS; task += WORK_GROUP)
            prepare_head(heads, item->origin, item->kv_head, task, worker, slot);
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
    return heads->query ? heads->queries + (worker - item->kv_head) * (GROUP * K_HEAD_SIZE) : t->query;
}
#else
#define OWN_HEAD_PARAMETERS
#define NEW_HEADS 0
typedef int NewHeads;

INLINE global const ELEMENT *prepare_item(const Tensors *t, const Item *item, const NewHeads *heads) {
    return t->query;
}
#endif
