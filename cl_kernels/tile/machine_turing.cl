// NVIDIA's GPUs before sm_80. Their lanes talk through shfl.sync, but they lack machine_nvidia.cl's copies.

#include "tile/machine_standard.cl"

#define SUBGROUP_ATTRIBUTE

INLINE float lane_read(float x, int source) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, %2, -1;" : "+f"(x) : "r"(source), "n"((32 - LANES) << 8 | 31));
    return x;
}

INLINE float lane_exchange(float x, int mask) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(x) : "r"(mask));
    return x;
}
