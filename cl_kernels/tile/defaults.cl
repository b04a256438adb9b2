// What a back end may define for itself, before it includes tile.cl.

#ifndef SUBGROUP_ID  // in a form that the compiler knows to be the same in all lanes
#define SUBGROUP_ID (work_item() / LANES)
#endif
#ifndef RING_SLOT  // the stage that a step uses
#define RING_SLOT(step) ((step) % STAGES)
#endif
#ifndef EACH_COPY  // GEMM's loop over a work-item's copies
#define EACH_COPY EACH
#endif
#ifndef PARTS_AT_ONCE  // of split attention, that a work-item loads together
#define PARTS_AT_ONCE 8
#endif
#ifndef GEMV_ATTRIBUTE
#define GEMV_ATTRIBUTE
#endif
