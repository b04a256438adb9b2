// A linear layer (layer.cl) on Hopper's warpgroups. x is of type OPERAND, in whole pieces (see prepare.cl).
//
//   sums^T = weights . x^T
//
// The weights are the left operand, which wgmma takes from registers, so codes are decoded on their way there.
// x is the right operand, and may have as few as 16 rows.
//
// A work-group takes blocks of ROWS x COLUMNS sums one after another. Its first warpgroup, the producer, only copies
// through a RING of stages that are DEPTH deep, running ahead into the next block. The other two, the consumers,
// multiply 64 columns each. Where blocks are too few to fill the GPU, several work-groups share one's depth.

#include "linear/hopper/producer.cl"
#include "linear/hopper/bulk_producer.cl"
#include "linear/hopper/mainloop.cl"
#include "linear/hopper/epilogue.cl"

// What a work-item keeps from block to block.
typedef struct {
    bool is_producer;
    CodeTable table;
    uint use;  // of the ring
    global const RowMap *map;  // of x, if BULK
} Role;

// There must be no more parts than steps.
INLINE void take_block(const Layer *layer, local Workspace *space, Role *role, Corner first, Parts parts) {
    const uint steps = CEIL_DIV(layer->size.inputs, DEPTH);
    const Depths depths = {steps * parts.own / parts.count * DEPTH, steps * (parts.own + 1) / parts.count * DEPTH};
    if (role->is_producer) {
        if (BULK) produce_in_bulk(layer, space, role->map, first, depths, &role->use);
        else produce(layer, space, first, depths, &role->use);
        return;
    }
    Sums sums[ROW_TILES];
    consume(space, role->table, depths, &role->use, sums);
    if (parts.count == 1 || add_parts(space, parts, sums)) write_results(layer, space, first, sums);
}

// Runs `blocks`, a loop around take_block, in each role. Each has its own copy of the loop, so that the consumers can
// have the registers that the producer does not need.
#define IN_EACH_ROLE(layer, space, map, role, blocks)                                        \
    if (work_item() == 0) init_ring((space)->ring, RING, BULK ? BULK_PRODUCERS : WARPGROUP); \
    const CodeTable table = layer_table(layer, &(space)->table, WORK_GROUP);                 \
    barrier(CLK_LOCAL_MEM_FENCE);                                                            \
    if (warpgroup() == 0) {                                                                  \
        give_up_registers(88);                                                               \
        if (BULK) map_x(layer, space, map);                                                  \
        Role role = {true, table, 0, map};                                                   \
        blocks;                                                                              \
        commit_copies();                                                                     \
        await_copies(0);                                                                     \
    } else {                                                                                 \
        take_registers(208);                                                                 \
        Role role = {false, table, 0, 0};                                                    \
        blocks;                                                                              \
    }
