// Intel's subgroups, which move whole tiles at once by cl_intel_subgroup_local_block_io.
//
// In a block access, lane l has the elements l, l + LANES, l + 2 * LANES, ... from one shared address.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define BLOCK_READS 1
#define SUBGROUP_ID ((int)get_sub_group_id())
// Unrolled, each turn of a copy would keep its addresses in registers.
#define EACH_COPY(i, count) _Pragma("nounroll") for (int i = 0; i < (count); i++)
#define PARTS_AT_ONCE 2  // reduce_parts may get 32 lanes, and has few registers then
// A ring of one stage is always at slot 0. A compiler that knew it would compute every address in the stage
// before the loop, and spill them.
#define RING_SLOT(step) (STAGES > 1 ? (step) % STAGES : (step) >> 30)

#include "include/defines.cl"

TAKES_FLAG(CHECK_LANES);  // whether this is a test on a processor, which checks the rules of a GPU

// Intel's compiler (22.43) loses the unroll pragmas of a function that it reads after its caller, and the
// tiles then land in memory. It reads annotated functions first, then external ones, and static ones last.
#if !CHECK_LANES
#define GEMV_ATTRIBUTE SUBGROUP_ATTRIBUTE  // left to itself, it takes 32 lanes and spills
#undef INLINE
#if LARGE_REGISTERS  // annotates the kernel, in xmx_builtin.cl
#define INLINE __attribute__((always_inline, annotate("before the kernel")))
#else
#define INLINE __attribute__((always_inline))
#endif
#endif

#include "tile/machine_intel.cl"

// Zero, though the compiler cannot tell. What is computed from it stays inside its loop: left alone, the
// compiler works out a hundred addresses beforehand, and spills them. All lanes must call it together.
INLINE int hidden_zero(void) { return CHECK_LANES ? 0 : sub_group_broadcast(get_sub_group_local_id(), 0); }
#define FIRST_HELD_ROW hidden_zero()

// For the same reason, attention's work-items fetch their ids from themselves. Any lanes may do that.
#if defined(V_IN_K) && !CHECK_LANES
#define get_local_id(axis) intel_sub_group_shuffle((uint)get_local_id(axis), get_sub_group_local_id())
#endif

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

#define DEFINE_BLOCK_WRITE(name, Vector, Element, builtin)                           \
    void __attribute__((overloadable)) builtin(local Element *, Vector);             \
    INLINE void name(local void *to, Vector values) {                                \
        builtin((local Element *)to, is_block(to) ? values : (Vector)((Element)-1)); \
    }
DEFINE_BLOCK_WRITE(write_shorts8, ushort8, ushort, intel_sub_group_block_write_us8)
DEFINE_BLOCK_WRITE(write_ints8, uint8, uint, intel_sub_group_block_write8)
