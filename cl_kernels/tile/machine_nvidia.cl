// machine_standard.cl's functions in PTX (sm_80 and later), and lanes that talk through shfl.sync.

#include "tile/pieces.cl"

#define SUBGROUP_ATTRIBUTE
#ifndef READ_ONCE  // then what is copied leaves the last cache first, and code and plan stay in it
#define READ_ONCE 0
#endif

INLINE float lane_read(float x, int source) {
    float read;
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, %3, -1;"
                 : "=f"(read) : "f"(x), "r"(source), "n"((32 - LANES) << 8 | 31));
    return read;
}

INLINE float lane_exchange(float x, int mask) {
    float read;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(read) : "f"(x), "r"(mask));
    return read;
}

INLINE uint local_address(local const void *pointer) { return (uint)(size_t)pointer; }

INLINE void copy_async(local void *to, global const void *from, int size, bool present) {
    if (size < 16) {
        UNROLL for (int at = 0; at < size; at += 4)
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                         :: "r"(local_address(to) + at), "l"((global const char *)from + at), "r"(present ? 4 : 0));
    } else if (READ_ONCE) {
        ulong policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        UNROLL for (int at = 0; at < size; at += 16) {
            // NVIDIA's assembler (13.0) makes an illegal instruction of a hinted copy whose address is a sum
            // with a uniform register. This minimum changes nothing, but hides the sum.
            uint address = local_address(to) + at;
            asm("min.u32 %0, %0, 0xffffff0;" : "+r"(address));
            asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
                         :: "r"(address), "l"((global const char *)from + at), "r"(present ? 16 : 0), "l"(policy));
        }
    } else {
        UNROLL for (int at = 0; at < size; at += 16)
            asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                         :: "r"(local_address(to) + at), "l"((global const char *)from + at), "r"(present ? 16 : 0));
    }
}

#define copy_piece(to, from, present) copy_async(to, from, sizeof(Piece), present)
#define copy_operand_piece(to, from, present) copy_async(to, from, sizeof(OperandPiece), present)
#define copy_index(to, from, present) copy_async(to, from, sizeof(int), present)
#define copy_scale(to, from, present) copy_async(to, from, sizeof(Scale), present)

INLINE void commit_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }
#define await_copies(batches_left_in_flight) \
    asm volatile("cp.async.wait_group %0;" :: "n"(batches_left_in_flight) : "memory")

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE int count_arrival(global int *counter) {
    int before;
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
    return before;
}

INLINE void warm_line(global const void *line) { asm volatile("prefetch.global.L2 [%0];" :: "l"(line)); }

INLINE Piece stream_piece(global const Piece *from) {
    if (sizeof(Piece) > 16) return *from;
    uint a, b, c, d;
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"(from));
    union { uint4 words; Piece piece; } read = {(uint4)(a, b, c, d)};
    return read.piece;
}
