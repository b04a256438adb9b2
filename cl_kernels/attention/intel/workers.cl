// The entry point of schedule.cl: each work-group takes its share of a plan's items.
//
// The arguments wait in local memory, and each phase reads them and its item afresh. Otherwise all that the epilogue
// needs would hold registers during the loop over keys, which has none to spare.

#include "attention/intel/schedule.cl"
#include "attention/own_heads.cl"

TILE_KERNEL void KERNEL_NAME(TENSOR_PARAMETERS OWN_HEAD_PARAMETERS) {
    local Workspace space;
    local Tensors arguments;
    local NewHeads head_arguments;
    const Tensors given = TENSORS;
    const NewHeads given_heads = NEW_HEADS;
    if (work_item() == 0) {
        arguments = given;
        head_arguments = given_heads;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const uint worker = get_group_id(0);
    for (int index = first_item(&given, team_of(&given, worker));; index++) {
        Tensors t = arguments;
        if (index == first_item(&t, team_of(&t, worker) + 1)) break;
        Item item = item_at(&t, worker, index);
        const NewHeads heads = head_arguments;
        t.query = prepare_item(&t, &item, &heads);
        Held held;
        attend(&t, &item, &space, &held);
        barrier(CLK_LOCAL_MEM_FENCE);  // the results take the inputs' place

        t = arguments;
        item = item_at(&t, worker, index);
        finish(&t, &item, &space.results, held.softmax, held.output);
    }
}
