// A work-group's task, by attention/intel/schedule.cl.
//
// As in attention/intel/workers.cl, the item waits in local memory, and each phase reads it afresh. That also hides
// its values from the compiler, which the schedule's OPAQUE_ZERO relies on.

#include "custom_ops/items.cl"
#include "attention/intel/schedule.cl"

typedef struct {
    Workspace workspace;
    Item item;
} TaskSpace;

INLINE void run_task(const Tensors *t, Task task, local TaskSpace *space) {
    if (work_item() == 0) space->item = own_item(task);
    barrier(CLK_LOCAL_MEM_FENCE);

    Item item = space->item;
    Held held;
    attend(t, &item, &space->workspace, &held);
    barrier(CLK_LOCAL_MEM_FENCE);  // the results take the inputs' place

    item = space->item;
    finish(t, &item, &space->workspace.results, held.softmax, held.output);
}
