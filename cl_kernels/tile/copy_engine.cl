// Hopper's copy engine. One instruction moves kilobytes to local memory, and reports them to a signal.
//
// That matters beside wgmma, which leaves the other instructions only about half of their usual speed.

#include "tile/hopper.cl"

// True in one lane. The compiler knows that, and starts a copy without a loop over the lanes.
INLINE bool is_elected(void) {
    int elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, -1; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
    return elected;
}

// Holds the signal's next flip back until this many bytes have landed.
INLINE void expect_bytes(local Signal *signal, int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" :: "r"(local_address(signal)), "r"(bytes) : "memory");
}

INLINE void copy_bytes(local void *to, global const void *from, int bytes, local Signal *signal) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(local_address(to)), "l"(from), "r"(bytes), "r"(local_address(signal)) : "memory");
}

// A map tells the engine how to gather rows into a swizzled panel (pieces.cl). It must lie in global memory.
typedef struct __attribute__((aligned(128))) {
    uint words[LANES];
} RowMap;

#define SET(field, operands, kind, value)                                                       \
    asm volatile(SM_90A("tensormap.replace.tile." field " [%0], " operands ";")                 \
                 :: "r"(local_address(draft)), kind(value) : "memory")
#define SET_32(field, operands, value) SET(field ".shared::cta.b1024.b32", operands, "r", (int)(value))
#define SET_64(field, operands, value) SET(field ".shared::cta.b1024.b64", operands, "l", (long)(value))
#define SET_CHOICE(field, choice) SET(field ".shared::cta.b1024.b32", "%1", "n", choice)
#define SET_AXIS(axis, extent, copied)          \
    SET_32("global_dim", #axis ", %1", extent); \
    SET_32("box_dim", #axis ", %1", copied);    \
    SET_32("element_stride", #axis ", %1", 1)
#define SET_OUTER_AXIS(axis, previous, extent, copied, stride) \
    SET_AXIS(axis, extent, copied);                            \
    SET_64("global_stride", #previous ", %1", stride)

// Rows, a multiple of 8, and pieces of each, also a multiple of 8.
typedef struct {
    int rows, width;
} Extent;

// One subgroup maps a matrix whose rows lie `stride` bytes apart, to be copied a panel at a time.
// OpenCL's host has no call for that. Whoever uses the map calls acquire_map first.
INLINE void make_map(global RowMap *map, local RowMap *draft, global const void *tensor, long stride, Extent matrix,
                     Extent panel) {
    draft->words[lane()] = 0;
    asm volatile("bar.warp.sync -1;" ::: "memory");
    if (lane() == 0) {
        SET_64("global_address", "%1", tensor);
        SET_CHOICE("elemtype", 1);      // 16 bits
        SET_CHOICE("swizzle_mode", 3);  // within 128 bytes
        SET_CHOICE("rank", 4);          // five axes: the panel's four, and the piece where the matrix starts
        SET_AXIS(0, 64, 64);
        SET_OUTER_AXIS(1, 0, 8, 8, stride);
        SET_OUTER_AXIS(2, 1, matrix.width / 8, panel.width / 8, 8 * sizeof(Piece));
        SET_OUTER_AXIS(3, 2, matrix.rows / 8, panel.rows / 8, 8 * stride);
        SET_OUTER_AXIS(4, 3, INT_MAX, 1, sizeof(Piece));
    }
    asm volatile("bar.warp.sync -1;"
                 "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
                 " [%0], [%1], 128;"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                 :: "l"(map), "r"(local_address(draft)) : "memory");
}

INLINE void acquire_map(global const RowMap *map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(map) : "memory");
}

// The panel from `row` and `piece` on, of the matrix that starts `origin` pieces into the tensor.
INLINE void copy_rows(local void *to, global const RowMap *map, int origin, int row, int piece, local Signal *signal) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {0, 0, %2, %3, %4}], [%5];"
                 :: "r"(local_address(to)), "l"(map), "r"(piece / 8), "r"(row / 8), "r"(origin),
                    "r"(local_address(signal)) : "memory");
}
