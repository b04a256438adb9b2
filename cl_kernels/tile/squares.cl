// A square: 16 x 16 words of 16 bits, which Intel's subgroups move between memory and registers as they lie.
//
// It is stored row after row, and each half of it is one block read: a lane gets LANE_WORDS neighbours of each of
// eight rows. squares_xmx.cl and squares_shuffled.cl multiply by squares. Beside tile.cl's Left, Sums, to_left,
// row_max and row_sum, and the places of a lane's sums, they define:
//
//   Right                                       half a square, ready to multiply
//   Right to_right(rows), floats_to_right(floats)
//   void  multiply_add(&sums, &left, &right, h)   by half h
//   void  scale_rows(&sums, factors)              one factor for each of HELD_ROWS

#include "tile/global_blocks.cl"
#include "tile/tile.cl"

TAKES(LANES, LANES == 8 || LANES == 16);
TAKES(OPERAND, sizeof(OPERAND) == 2);

#define LANE_WORDS (16 / LANES)
#define HALF_SQUARE_BYTES 256

// In EightRowsOfFloats, a lane's word j of a row is component row * LANE_WORDS + j.
#if LANES == 8
typedef uint LaneWords;
typedef uint8 EightRows;
typedef float16 EightRowsOfFloats;
#define read_global_row read_global_ints1
#define read_global_rows read_global_ints8
#define read_local_rows read_ints8
#define write_local_rows write_ints8
#define ROWS_IN_F16(floats) as_uint8(convert_half16(floats))
#define JOIN_WORDS(words) (convert_uint8((words)[0]) | convert_uint8((words)[1]) << 16)
#define VALUE_OF_f16(words, j) (float)as_half2(words)[j]
#else
typedef ushort LaneWords;
typedef ushort8 EightRows;
typedef float8 EightRowsOfFloats;
#define read_global_row read_global_shorts1
#define read_global_rows read_global_shorts8
#define read_local_rows read_shorts8
#define write_local_rows write_shorts8
#define ROWS_IN_F16(floats) as_ushort8(convert_half8(floats))
#define JOIN_WORDS(words) (words)[0]
#define VALUE_OF_f16(words, j) (float)as_half((ushort)(words))
#endif
#define VALUE_OF_bf16(words, j) widen_bf16((words) >> 16 * (j))
#define VALUE_OF PASTE(VALUE_OF_, OPERAND)

#define EACH_WORD(j) UNROLL for (int j = 0; j < LANE_WORDS; j++)

// Zero for a number from 0 to INT_MAX, though the compiler cannot tell. What is computed from it stays in the loop
// where that number changes. Left alone, the compiler works out dozens of addresses beforehand, gives each a
// register, and spills.
#define OPAQUE_ZERO(loaded) ((uint)(loaded) >> 31)

INLINE uint opaque_lane(int loaded) { return get_sub_group_local_id() + OPAQUE_ZERO(loaded); }

// Where a lane's word j lies in its row.
INLINE uint held_place(uint lane, int j) { return lane * LANE_WORDS + j; }
