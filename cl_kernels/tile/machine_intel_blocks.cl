// Intel's subgroups, which move whole tiles at once by cl_intel_subgroup_local_block_io.
//
// In a block access, lane l has the elements l, l + LANES, l + 2 * LANES, ... from one shared address.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define BLOCK_READS 1
#define SUBGROUP_ID ((int)get_sub_group_id())

#include "tile/machine_intel.cl"

// A reduction works on halves of a register, where a shuffle would go through the address register.
INLINE float row_max(float x) { return sub_group_reduce_max(x); }
INLINE float row_sum(float x) { return sub_group_reduce_add(x); }

// A GPU needs every lane to take part, and a block at one address that is a multiple of 16. A processor
// would forgive that, so with CHECK_LANES whatever breaks a rule gives NaN.
#if CHECK_LANES
static bool all_lanes_agree(uint x) { return sub_group_reduce_add((int)(x == sub_group_reduce_max(x))) == LANES; }
static bool is_block(local const void *at) { return all_lanes_agree((size_t)at) & ((size_t)at % 16 == 0); }
#else
#define is_block(at) true
#endif

// The built-ins are declared here because Intel's offline compiler has them, yet does not declare them.
#define DEFINE_BLOCK_READ(name, Vector, Element, builtin)                   \
    Vector __attribute__((overloadable)) builtin(const local Element *);    \
    INLINE Vector name(local const void *from) {                            \
        Vector loaded = builtin((local const Element *)from);               \
        return is_block(from) ? loaded : (Vector)((Element)-1);             \
    }
DEFINE_BLOCK_READ(read_shorts1, ushort, ushort, intel_sub_group_block_read_us)
DEFINE_BLOCK_READ(read_shorts2, ushort2, ushort, intel_sub_group_block_read_us2)
DEFINE_BLOCK_READ(read_shorts4, ushort4, ushort, intel_sub_group_block_read_us4)
DEFINE_BLOCK_READ(read_shorts8, ushort8, ushort, intel_sub_group_block_read_us8)
DEFINE_BLOCK_READ(read_ints1, uint, uint, intel_sub_group_block_read)
DEFINE_BLOCK_READ(read_ints2, uint2, uint, intel_sub_group_block_read2)
DEFINE_BLOCK_READ(read_ints4, uint4, uint, intel_sub_group_block_read4)
DEFINE_BLOCK_READ(read_ints8, uint8, uint, intel_sub_group_block_read8)

void __attribute__((overloadable)) intel_sub_group_block_write4(local uint *, uint4);
INLINE void write_ints4(local void *to, uint4 values) {
    intel_sub_group_block_write4((local uint *)to, is_block(to) ? values : (uint4)((uint)-1));
}
