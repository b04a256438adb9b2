// Attention for many rows on Hopper, where copies, products and softmax overlap.
//
// A work-group is three specialised warpgroups. The producer only copies (producer.cl), running ahead into the next
// item. Two consumers take 64 rows each (mainloop.cl), and write them (epilogue.cl).
// A latent value is too wide for one consumer's registers. Then both take the same rows, and half of the columns each.
//
// This folder's paged_attention.cl or sdpa_opt.cl comes first, and names the kernel.

#include "attention/hopper/mainloop.cl"

TAKES(WORK_GROUP, WORK_GROUP == 3 * WARPGROUP);
TAKES(ROWS, ROWS * VALUE_GROUPS == 2 * 64);
TAKES(KEY_TILES, KEY_TILES == 4 || KEY_TILES == 8);
TAKES_FLAG(HAS_MASK);

// Three warpgroups share 504 registers a lane. With 40 the producer spills, which costs short prompts up to 4%.
// But with large heads or a mask, the consumers need the registers more.
#define PRODUCER_REGISTERS (LARGE_HEADS || HAS_MASK ? 40 : 56)
#define CONSUMER_REGISTERS ((504 - PRODUCER_REGISTERS) / 2)

TILE_KERNEL void KERNEL_NAME(TENSOR_PARAMETERS) {
    local Workspace space;
    const Tensors t = TENSORS;
    const int count = count_items(&t);
    if (work_item() == 0) {
        init_ring(space.query_ring, QUERY_STAGES, WARPGROUP);
        init_ring(space.ring, STAGES, WARPGROUP);
        async_fence();
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (count == 0) return;

    const int consumer = warpgroup() - 1;
    if (consumer < 0) {
        give_up_registers(PRODUCER_REGISTERS);
        produce_items(&t, &space);
    } else {
        take_registers(CONSUMER_REGISTERS);
        consume_items(&t, count, &space, consumer);
    }
}
