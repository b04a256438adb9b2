// The tile layer: the few matrix operations that every kernel is written in.
//
// A subgroup of LANES work-items holds three kinds of tile in its registers:
//
//   Left   TILE_ROWS x 16   operand
//   Right  16 x 16          operand
//   Sums   TILE_ROWS x 16   f32 accumulator; a lane holds HELD_ROWS x HELD_COLUMNS of it, as at[i][j]
//
// A back end defines those types and numbers, and these functions. The whole work-group calls them together.
//
//   int   held_row(i), held_column(j)       where at[i][j] lies in the tile, which is
//                                           held_column(0) + COLUMN_OFFSET(j) for a constant offset
//   Left  load_left(pieces, width, row, column)       from a swizzled panel of OPERAND values
//   Right load_right(panel, row, column)              panel rows are the product's depth, as in V
//   Right load_right_transposed(panel, row, column)   panel rows are the product's columns, as in K
//   Left  to_left(sums)                     a product as the operand of the next one
//   void  multiply_add(&sums, &left, &right)
//   float row_max(x), row_sum(x)            over the lanes that share a row; each of them gets the result
//
// Panels are in pieces.cl. Talk between lanes, copies and fast maths are in machine_*.cl.

#include "tile/defaults.cl"
#include "tile/pieces.cl"

TAKES(LANES, IS_POWER_OF_2(LANES));
TAKES(WORK_GROUP, WORK_GROUP >= 1);
TAKES_FLAG(UNROLL_TILES);
TAKES(UNROLL_DEPTH, UNROLL_DEPTH >= 1);
// A kernel with a ring of stages also has STAGES.

// Tile arrays stay in registers only if every loop over them is unrolled. A processor has too few
// registers to gain from that, and would spend minutes compiling.
#if UNROLL_TILES
#define UNROLLED UNROLL
#else
#define UNROLLED _Pragma("nounroll")
#endif
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)
// No array is indexed by the depth of a product, so unrolling it pays only where its body is short.
#define ALONG_DEPTH(i, count) PRAGMA(unroll UNROLL_DEPTH) for (int i = 0; i < (count); i++)
#define EACH_HELD(i, j) EACH(i, HELD_ROWS) UNROLL for (int j = 0; j < HELD_COLUMNS; j++)

// Shares `count` tasks among the work-group's work-items.
#define SHARED(task, count) for (int task = work_item(); task < (count); task += WORK_GROUP)

// In a ring of STAGES stages: waits for the oldest, and runs `refill` once everybody is done with the last.
#define ADVANCE_RING(refill)                  \
    do {                                      \
        if (STAGES == 1) {                    \
            barrier(CLK_LOCAL_MEM_FENCE);     \
            refill;                           \
        }                                     \
        await_copies(MAX(STAGES - 2, 0));     \
        barrier(CLK_LOCAL_MEM_FENCE);         \
        if (STAGES > 1) refill;               \
    } while (0)

#define TILE_KERNEL kernel __attribute__((reqd_work_group_size(WORK_GROUP, 1, 1))) SUBGROUP_ATTRIBUTE

// The masks tell the compiler that these are small and not negative, which makes / and % cheap.
INLINE int work_item(void) { return WORK_GROUP == 1 ? 0 : get_local_id(0) & 1023; }
INLINE int lane(void) { return work_item() & (LANES - 1); }
INLINE int subgroup(void) { return SUBGROUP_ID; }
