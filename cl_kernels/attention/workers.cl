// The entry point of schedule.cl: each work-group takes its share of a plan's items.

#include "attention/schedule.cl"
#include "attention/own_heads.cl"

TILE_KERNEL void KERNEL_NAME(TENSOR_PARAMETERS OWN_HEAD_PARAMETERS) {
    local Workspace space;
    Tensors t = TENSORS;
    const NewHeads heads = NEW_HEADS;
    // An item, its blocks and its keys are found one after another. This spares the first two a trip to memory.
    if (get_global_id(0) < settings.plan_lines) warm_line(plan + 32 * get_global_id(0));
    const int team = team_of(&t, get_group_id(0)), begin = first_item(&t, team), end = first_item(&t, team + 1);
    Item item = item_at(&t, get_group_id(0), team);  // a guess that saves a wait, if each team has one item
    for (int index = begin; index < end; index++) {
        if (index != team || index != begin) item = item_at(&t, get_group_id(0), index);
        t.query = prepare_item(&t, &item, &heads);
        attend(&t, &item, &space);
    }
}
