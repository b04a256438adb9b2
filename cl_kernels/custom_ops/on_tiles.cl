// A work-group's task, by attention/schedule.cl. on_squares.cl has the same for Intel's GPUs.

#include "custom_ops/items.cl"
#include "attention/schedule.cl"

typedef Workspace TaskSpace;

INLINE void run_task(const Tensors *t, Task task, local TaskSpace *space) {
    const Item item = own_item(task);
    attend(t, &item, space);
}
