// How Intel's subgroups load straight from global memory. Include it after the back end's machine header.
//
//   read_global_ints<n>(at), read_global_shorts<n>(at)   lane l gets the elements l, l + LANES, ... from `at` on
//   prefetch_lines(at, bytes)                            starts to bring them into the last cache
//   read_2d_<rows>(surface, column, row, to)             if BLOCK_2D: two tiles of a row-major matrix
//
// All lanes call these together, with the same arguments. A processor would forgive much that a GPU does not, so
// with CHECK_LANES a read that breaks a rule of its extension gives NaN.

#include "tile/machine_intel_blocks.cl"

#define CACHE_LINE 64

#if CHECK_LANES
static bool is_global_block(global const void *at) { return all_lanes_agree((size_t)at) & ((size_t)at % 4 == 0); }
#else
#define is_global_block(at) true
#endif

#define DEFINE_GLOBAL_READ(name, Vector, Element, builtin)                \
    Vector __attribute__((overloadable)) builtin(const global Element *); \
    INLINE Vector name(global const void *at) {                           \
        Vector loaded = builtin((global const Element *)at);              \
        return is_global_block(at) ? loaded : (Vector)((Element)-1);      \
    }
DEFINE_GLOBAL_READ(read_global_shorts1, ushort, ushort, intel_sub_group_block_read_us)
DEFINE_GLOBAL_READ(read_global_shorts4, ushort4, ushort, intel_sub_group_block_read_us4)
DEFINE_GLOBAL_READ(read_global_shorts8, ushort8, ushort, intel_sub_group_block_read_us8)
DEFINE_GLOBAL_READ(read_global_ints1, uint, uint, intel_sub_group_block_read)
DEFINE_GLOBAL_READ(read_global_ints2, uint2, uint, intel_sub_group_block_read2)
DEFINE_GLOBAL_READ(read_global_ints4, uint4, uint, intel_sub_group_block_read4)
DEFINE_GLOBAL_READ(read_global_ints8, uint8, uint, intel_sub_group_block_read8)

// A lane takes a cache line, so one message asks for LANES of them. `bytes` is a constant, and all of them must
// lie in the buffer. Old compilers leave the prefetch out.
INLINE void prefetch_lines(global const void *at, const int bytes) {
    UNROLL for (int first = 0; first < bytes; first += LANES * CACHE_LINE) {
        const uint own = min(get_sub_group_local_id() * CACHE_LINE, (uint)(bytes - first - 4));
        prefetch((global const uint *)((global const char *)at + first + own), 1);
    }
}

// cl_intel_subgroup_2d_block_io, for 16-bit elements and 16 lanes. Lane l gets
//
//     to[tile * rows + r] = matrix[row + r][column + 16 * tile + l],   for tile = 0 and 1
//
// so each eight of them are a left operand of dpas. What lies outside the matrix is zero.
#if BLOCK_2D
typedef struct {
    global const void *base;   // a multiple of 64
    int width, height, pitch;  // width and pitch in bytes: at least 64, and multiples of 4 and of 16
} Surface;

#if CHECK_LANES
static void emulate_2d_read(Surface from, int column, int row, int rows, ushort *to) {
    const bool together = all_lanes_agree((size_t)from.base) & all_lanes_agree(from.width) &
                          all_lanes_agree(from.height) & all_lanes_agree(from.pitch) & all_lanes_agree(column) &
                          all_lanes_agree(row);
    const bool allowed = together && LANES == 16 && column % 2 == 0 && (size_t)from.base % 64 == 0 &&
                         from.width >= 64 && from.width <= 1 << 24 && from.width % 4 == 0 && from.height > 0 &&
                         from.height <= 1 << 24 && from.pitch >= from.width && from.pitch % 16 == 0;
    for (int at = 0; at < 2 * rows; at++) {
        const int x = column + at / rows * 16 + get_sub_group_local_id(), y = row + at % rows;
        const bool inside = x >= 0 && 2 * x < from.width && y >= 0 && y < from.height;
        to[at] = !allowed ? 0xffff : inside ? ((global const ushort *)from.base)[(long)y * from.pitch / 2 + x] : 0;
    }
}
#define READ_2D(rows, from, column, row, to) emulate_2d_read(from, column, row, rows, to)
#else
#define READ_2D(rows, from, column, row, to)          \
    intel_sub_group_2d_block_read_16b_##rows##r16x2c( \
        (global void *)from.base, from.width, from.height, from.pitch, (int2)(column, row), to)
#endif

#define DEFINE_2D_READ(rows)                                                            \
    INLINE void read_2d_##rows(Surface from, int column, int row, private ushort *to) { \
        READ_2D(rows, from, column, row, to);                                           \
    }
DEFINE_2D_READ(8)
DEFINE_2D_READ(16)
DEFINE_2D_READ(32)
#endif
